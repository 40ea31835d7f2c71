"""GCCS with adversarial training, as in the table's row gccs+pgd-at, on 300 of the digits."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Subset
from training_loop import digits

import gccs_adapters
import gccs_bench
import gccs_plugin

EPS, EPOCHS = 0.1, 20

torch.manual_seed(0)
training_set, x_test, y_test = digits()
loader = DataLoader(Subset(training_set, range(300)), batch_size=64, shuffle=True)
network = nn.Sequential(
    nn.Conv2d(1, 32, 3), nn.BatchNorm2d(32), nn.ReLU(),
    nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.ReLU(),
    nn.Flatten(), nn.Linear(32 * 4 * 4, 10),
)  # fmt: skip
model = gccs_plugin.wrap(network, num_classes=10)
criterion = model.criterion()

# Tune the weight decay: on few images it matters more than the loss does.
optimizer = torch.optim.AdamW(model.parameters(), lr=0.004, weight_decay=1.2)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader))
for step, (x, y) in enumerate(batch for _ in range(EPOCHS) for batch in loader):
    adversarial = gccs_adapters.attack(model, x, y, "pgd", eps=EPS, steps=2, seed=step)
    optimizer.zero_grad()
    criterion(model(adversarial), y).backward()
    optimizer.step()
    schedule.step()

print(gccs_bench.audit(model, x_test, y_test, eps=EPS))
