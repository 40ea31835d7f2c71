"""Checks the classes that a targeted audit's attacker wants."""

from typing import Any

import torch
from torch import Tensor

from gccs_adapters.checks import checked_labels
from gccs_plugin.arguments.checks import describe

from .attacks.model import ModelUnderAttack


class Targets:
    """Holds one target class, or one for each image."""

    def __init__(self, given: Any) -> None:
        try:
            self.classes = torch.as_tensor(given).detach().cpu().clone()
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"targets must be one class index, or one for each image; got {describe(given)}."
            ) from error

    @classmethod
    def checked(cls, given: Any, images: object = None) -> "Targets | None":
        """Return the targets, if any. Their number is checked at once if `images` is a tensor."""
        if given is None:
            return None
        targets = cls(given)
        if isinstance(images, Tensor) and images.ndim:
            targets.for_all(len(images))
        return targets

    def of(self, chunk: ModelUnderAttack, start: int) -> Tensor:
        """Return the targets of a chunk that has `start` images before it."""
        count = len(chunk.x)
        if self.classes.ndim and len(self.classes) < start + count:
            raise ValueError(f"There are {len(self.classes)} targets, but more images than that.")
        classes = self.classes[start : start + count] if self.classes.ndim else self.for_all(count)
        return checked_labels(classes, count, chunk.num_classes, "targets")

    def for_all(self, count: int) -> Tensor:
        if not self.classes.ndim:
            return self.classes.repeat(count)
        if len(self.classes) != count:
            raise ValueError(f"There are {len(self.classes)} targets for {count} images.")
        return self.classes.flatten().long()
