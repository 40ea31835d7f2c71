"""Wrap one model from every timm family and every torchvision classification builder.

Each must return one (N, D) tensor in both modes, give every trainable parameter a gradient, and
leave batch-norm statistics where they were. timm models are also tried with num_classes=0.
"""

import warnings
from collections.abc import Iterator

import timm
import torch
from torch import nn
from torchvision import models

import gccs_plugin
from gccs_plugin._support.networks import fixed_size, likely_shape

from .records import Record, print_table, study_parser

CLASSES = 7
_SMALL_SIDE = 64


def build(library: str, name: str, **options: int) -> nn.Module:
    if library == "timm":
        return timm.create_model(name, **options)
    quick = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    return models.get_model(name, **quick)


def check(backbone: nn.Module) -> list[str]:
    """What is wrong with the wrapped model; nothing, if all is well."""
    model = gccs_plugin.wrap(backbone, CLASSES)
    own = dict(backbone.named_buffers())
    faults = [
        f"{name} moved"
        for name, buffer in model.backbone.named_buffers()
        if "running_" in name and not torch.equal(buffer, own.get(name, buffer))
    ]
    x = _images(model)
    model.train()
    for part in model.modules():
        if hasattr(part, "drop_prob"):  # Stochastic depth may skip a whole block.
            part.drop_prob = 0.0  # type: ignore[assignment]
    z = model(x)
    if z.shape != (2, CLASSES):
        faults.append(f"train mode returns {tuple(z.shape)}")
    model.criterion()(z, torch.tensor([0, 1])).backward()
    return faults + [
        f"{name} has no gradient"
        for name, weight in model.named_parameters()
        if weight.requires_grad and weight.grad is None
    ]


@torch.no_grad()
def _images(model: gccs_plugin.GCCSClassifier) -> torch.Tensor:
    """Two images that the model takes in eval mode: small ones if it can, to save time."""
    channels, height, width = likely_shape(model.backbone)
    model.eval()
    if fixed_size(model.backbone) is None:
        try:
            model(x := torch.rand(2, channels, _SMALL_SIDE, _SMALL_SIDE))
            return x
        except (RuntimeError, AssertionError, ValueError):
            pass
    model(x := torch.rand(2, channels, height, width))  # The head refuses any other output shape.
    return x


def smallest_of_each_family() -> Iterator[str]:
    for family in timm.list_modules():
        # Those SAM models take 1024-pixel images; their 224-pixel sibling has the same head.
        if names := timm.list_models(module=family, exclude_filters=["samvit_*_patch16"]):
            yield min(names, key=_guessed_size)


def _guessed_size(name: str) -> tuple[int, int, str]:
    """By name, since building every model to count its weights takes longer than the sweep."""
    small = ("atto", "femto", "pico", "nano", "xxs", "tiny", "_ti", "xs", "_t", "b0", "f0", "small")
    rank = next((at for at, word in enumerate(small) if word in name), len(small))
    large = any(word in name for word in ("large", "huge", "giant", "384", "512"))
    return rank + 100 * large, len(name), name


def measure(library: str, name: str, options: dict[str, int]) -> Record:
    try:
        faults = check(build(library, name, **options))
    except Exception as error:  # The sweep's job is to list these.
        faults = [f"{type(error).__name__}: {error}"]
    return {"faults": faults[:4]}


def main() -> None:
    parser = study_parser(__doc__, "backbones")
    records = parser.parse_args().records
    warnings.simplefilter("ignore")
    cases: list[tuple[str, str, dict[str, int]]]
    cases = [("timm", name, {}) for name in smallest_of_each_family()]
    cases += [("timm", name, {"num_classes": 0}) for _, name, _ in cases]
    cases += [("torchvision", name, {}) for name in models.list_models(models)]
    for library, name, options in cases:
        case = {"library": library, "model": name, "options": options}
        records.once(case, measure, library, name, options)
    failed = [record for record in records.read() if record["faults"]]
    print_table([{"passed": len(records.read()) - len(failed), "failed": len(failed)}])
    if failed:
        print_table(failed)
    raise SystemExit(bool(failed))


if __name__ == "__main__":
    main()
