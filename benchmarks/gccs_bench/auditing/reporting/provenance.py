"""What was audited, and how: all that a paper needs in order to cite the figure."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from gccs_plugin.preprocessing.normalize import Normalize
from gccs_plugin.preprocessing.steps import Preprocessing


@dataclass(frozen=True)
class Provenance:
    model: str | None  # A stored audit may lack it, and the effort and the seed.
    weights_sha256: str | None
    preprocessing: dict[str, Any]
    effort: str | None
    seed: int | None
    network: str | None = None  # For a file of weights.
    dataset: str | None = None
    outputs: list[int] | None = None  # The model's output for each label, if the rest are masked.
    notes: list[str] = field(default_factory=list)
    sources: list[str] | list[int] = field(default_factory=list)


def preprocessing_record(
    model: nn.Module, steps: Preprocessing, shape: tuple[int, ...]
) -> dict[str, Any]:
    """`steps` come before `model`. A model that `wrap` made has its own inside."""
    inner = next((part for part in model.modules() if isinstance(part, Normalize)), None)
    if inner is not None and steps.statistics is None:
        mean, std = (
            tuple(round(value, 6) for value in part.flatten().tolist())
            for part in (inner.mean, inner.std)
        )
        bgr = steps.bgr != (inner.order is not None)
        steps = Preprocessing((mean, std), bgr, "inside the model", steps.resizing)
    resizing = steps.resizing.description if steps.resizing else None
    return {"shape": list(shape), "resizing": resizing, **steps.to_dict()}
