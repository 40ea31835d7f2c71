"""A few broken images of each class, kept small, for the report's page."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from ..attacks.search import Search

_PER_CLASS, _LARGEST_SIDE = 6, 112


@dataclass(frozen=True)
class BrokenImage:
    clean: Tensor  # Bytes, 3×H×W.
    adversarial: Tensor
    prediction: int


class Gallery:
    def __init__(self) -> None:
        self.by_class: dict[int, list[BrokenImage]] = defaultdict(list)

    def add(self, search: Search) -> None:
        model = search.model
        for row in (model.is_open & ~search.still_robust).nonzero().flatten().tolist():
            shown = self.by_class[int(model.y[row])]
            if len(shown) < _PER_CLASS:
                pair = _thumbnail(model.x[row]), _thumbnail(search.worst[row])
                shown.append(BrokenImage(*pair, int(search.predictions[row])))


def _thumbnail(image: Tensor) -> Tensor:
    image = image if len(image) == 3 else image[:1].expand(3, -1, -1)
    scale = _LARGEST_SIDE / max(image.shape[1:])
    if scale < 1:
        size = [max(1, round(side * scale)) for side in image.shape[1:]]
        image = torch.nn.functional.interpolate(image[None], size, mode="area")[0]
    return (image * 255).round().byte().cpu()
