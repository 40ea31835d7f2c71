"""Fine-tune a pretrained timm model with Mixup, then save it, load it and audit it."""

import argparse

import timm
import torch
from timm.data import Mixup
from torch import Tensor
from torch.utils.data import DataLoader
from training_loop import digits

import gccs_bench
import gccs_plugin

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="resnet18.a1_in1k")
parser.add_argument("--pretrained", action=argparse.BooleanOptionalAction, default=True)
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--out", default="digits-gccs.safetensors")
options = parser.parse_args()


def enlarged(images: Tensor) -> Tensor:
    return torch.nn.functional.interpolate(images, size=32, mode="bilinear")


torch.manual_seed(0)
training_set, x_test, y_test = digits()
backbone = timm.create_model(options.model, pretrained=options.pretrained, in_chans=1)
# The wrapped model normalises as the backbone declares, so images stay in [0, 1].
model = gccs_plugin.wrap(backbone, num_classes=10)
criterion = model.criterion()
mixup = Mixup(mixup_alpha=0.2, label_smoothing=0.1, num_classes=10)

loader = DataLoader(training_set, batch_size=64, shuffle=True, drop_last=True)
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.005, options.epochs * len(loader))
for _ in range(options.epochs):
    for x, y in loader:
        mixed, soft_labels = mixup(enlarged(x), y)
        optimizer.zero_grad()
        criterion(model(mixed), soft_labels).backward()
        optimizer.step()
        schedule.step()

gccs_plugin.save(model, options.out)
loaded = gccs_plugin.load(options.out)
print(gccs_bench.audit(loaded, enlarged(x_test[:50]), y_test[:50], eps=4 / 255))
