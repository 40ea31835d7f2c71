"""Adversarial training in an ordinary training loop, on scikit-learn's digits."""

import torch
from torch import nn
from torch.utils.data import DataLoader
from training_loop import digits

import gccs_bench
import gccs_plugin

EPS, EPOCHS = 0.1, 12

torch.manual_seed(0)
training_set, x_test, y_test = digits()
network = nn.Sequential(
    nn.Conv2d(1, 32, 3), nn.BatchNorm2d(32), nn.ReLU(),
    nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.ReLU(),
    nn.Flatten(), nn.Linear(32 * 4 * 4, 10),
)  # fmt: skip
model = gccs_plugin.wrap(network, num_classes=10)
criterion = model.criterion()

optimizer = torch.optim.AdamW(model.parameters(), lr=0.003, weight_decay=0.3)
for epoch in range(1, EPOCHS + 1):
    # A budget that grows at first helps the network to start learning.
    budget = EPS * min(1, 2 * epoch / EPOCHS)
    for x, y in DataLoader(training_set, batch_size=64, shuffle=True):
        optimizer.zero_grad()
        gccs_plugin.robust_loss(model, criterion, x, y, eps=budget).backward()
        optimizer.step()

print(gccs_bench.audit(model, x_test, y_test, eps=EPS))
