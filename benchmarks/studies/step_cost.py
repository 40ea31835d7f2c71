"""The time of a ResNet-18 training step with GCCS over that with cross-entropy.

Steps alternate between the two, and the result is the median of the pairs' ratios. Run it on an
idle machine.
"""

import time
from collections.abc import Callable
from statistics import median

import timm
import torch
from torch import nn

import gccs_plugin
from gccs_plugin._support.devices import CPU

from .records import Record, print_table, study_parser

_WARM_UP_STEPS = 3


def timed_step(
    model: nn.Module, criterion: nn.Module, x: torch.Tensor, y: torch.Tensor
) -> Callable[[], float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)

    def step() -> float:
        began = time.perf_counter()
        optimizer.zero_grad()
        criterion(model(x), y).backward()
        optimizer.step()
        x[0, 0, 0, 0].item()  # It waits for an accelerator.
        return time.perf_counter() - began

    return step


def measure(
    classes: int, side: int, batch_size: int, pairs: int, device: torch.device = CPU
) -> Record:
    torch.manual_seed(0)
    x, y = torch.rand(batch_size, 3, side, side), torch.randint(classes, (batch_size,))
    x, y = x.to(device), y.to(device)
    plain = timm.create_model("resnet18", num_classes=classes).to(device)
    wrapped = gccs_plugin.wrap(plain, classes)
    baseline = timed_step(plain, nn.CrossEntropyLoss(), x, y)
    ours = timed_step(wrapped, wrapped.criterion(), x, y)
    ratios = [ours() / baseline() for _ in range(_WARM_UP_STEPS + pairs)]
    return {"ratio": round(median(ratios[_WARM_UP_STEPS:]), 4)}


def main() -> None:
    parser = study_parser(__doc__, "step-cost")
    parser.add_argument("--side", type=int, default=32)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--pairs", type=int, default=40)
    options = parser.parse_args()
    for classes in (10, 1000):
        key = {"classes": classes}
        key |= {name: getattr(options, name) for name in ("side", "batch_size", "pairs")}
        options.records.once(key, measure, *key.values())
    print_table(options.records.read())


if __name__ == "__main__":
    main()
