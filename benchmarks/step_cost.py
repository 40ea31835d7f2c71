"""The time of a ResNet-18 training step with GCCS over that with cross-entropy.

Steps alternate between the two, and the result is the median of the pairs' ratios. Run it on an
idle machine.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import median

import timm
import torch
from torch import nn

import _records
import gccs_plugin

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
        return time.perf_counter() - began

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=32)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--pairs", type=int, default=40)
    parser.add_argument("--out", type=Path, default=_records.RESULTS / "step-cost.jsonl")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "With .* classes the published")
    for classes in (10, 1000):
        torch.manual_seed(0)
        x = torch.rand(options.batch_size, 3, options.side, options.side)
        y = torch.randint(classes, (options.batch_size,))
        plain = timm.create_model("resnet18", num_classes=classes)
        wrapped = gccs_plugin.wrap(plain, classes)
        baseline = timed_step(plain, nn.CrossEntropyLoss(), x, y)
        ours = timed_step(wrapped, wrapped.criterion(), x, y)
        pairs = [(ours(), baseline()) for _ in range(_WARM_UP_STEPS + options.pairs)]
        ratio = median(gccs / other for gccs, other in pairs[_WARM_UP_STEPS:])
        shown = {key: getattr(options, key) for key in ("side", "batch_size", "pairs")}
        _records.append(options.out, {"classes": classes, **shown, "ratio": round(ratio, 4)})


if __name__ == "__main__":
    main()
