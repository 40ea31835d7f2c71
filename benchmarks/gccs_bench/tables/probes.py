"""Fingerprinting a user's loss, transform, network or attack.

A fingerprint covers the code, and what that code computes on a fixed batch.
"""

import json
import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from gccs_adapters.guard import Guarded, seeded

from ..data.dataset import Split
from ..data.feed import outputs
from ..defenses.defense import Defense
from ..defenses.fingerprints import UserCode
from ..models.networks import build_network
from ..training.trainer import Trainer
from ..workers import Workers

T = TypeVar("T")

_IMAGES = 4  # A model's outputs on this many images enter its fingerprint.


@dataclass(frozen=True)
class Prober:
    """Gives a user's code the fingerprints under which a table stores its results."""

    code: UserCode
    trainer: Trainer
    workers: Workers

    def model(
        self, names: Collection[str | None], build: Callable[[], nn.Module], images: Split
    ) -> str | None:
        """Return the fingerprint of what `build` makes, if one of `names` is a user's code."""
        if not (references := [name for name in self.code.objects if name in names]):
            return None
        return self._agreed(self.code.fingerprint(references, lambda: _described(build, images)))

    def shared_network(self) -> str | None:
        """Return the fingerprint of the table's own network, or None if it is no user's code."""
        name, data = self.trainer.setup.model, self.trainer.data
        build = partial(build_network, name, data.shape, len(data.class_names))
        return self.model([name], build, data.train)

    def attack(self, reference: str, options: object) -> str:
        """Return the fingerprint of a user's attack with these options."""
        return self._agreed(self.code.fingerprint([reference], options=options))

    def identified(self, row: Defense, baseline: Defense | None = None) -> Defense:
        """Return the defense with its fingerprint, and the value of its loss if that is a user's.

        A fine-tuned defense also depends on the code of the `baseline` that it starts from.
        """
        inherited = baseline.fingerprint if baseline and row.fine_tuned else None
        if not row.user_code:
            return replace(row, fingerprint=inherited)
        trainer = self.trainer
        loss_value: float | None = None

        def probe() -> object:
            nonlocal loss_value
            if row.has_own_loss:
                loss_value = self._loss_value(row)
            if row.network.user_code:
                return _described(lambda: trainer.untrained(row, 0).cpu(), trainer.data.train)
            return None

        with seeded(0, trainer.device):
            fingerprint = self.code.fingerprint(row.user_code, probe, [row.keywords, inherited])
        fingerprint, loss_value = self._agreed((fingerprint, loss_value))
        return replace(row, fingerprint=fingerprint, own_loss_value=loss_value)

    def _loss_value(self, row: Defense) -> float:
        """Compute a user's loss as a first step of training would."""
        trainer, images = self.trainer, self.trainer.data.train
        if row.open_setting:  # A default of zero could switch the term that matters off.
            row = row.with_setting(max(row.open_setting.grid))
        model, loss = trainer.untrained(row, 0).train(), trainer.loss(row, images)
        batch = images.sample(trainer.setup.batch_size)
        x, y = (tensor.to(trainer.device) for tensor in batch.tensors())
        in_bf16 = trainer.setup.precision == "bf16"
        with torch.enable_grad(), torch.autocast(trainer.device.type, torch.bfloat16, in_bf16):
            value = float(loss(model, x, y).detach())
        if not math.isfinite(value):
            raise FloatingPointError(f"the loss is {value}")
        return value

    def _agreed(self, value: T) -> T:
        """Return the main process's value. Under torchrun, a user's code may read its rank."""
        return json.loads(self.workers.from_main(lambda: json.dumps(value).encode()))


def _described(build: Callable[[], nn.Module], images: Split) -> list[object]:
    """Return the model, with a summary of its outputs that rounding seldom changes."""
    model = build()
    with suppress(RuntimeError, ValueError):  # A bare network may need images of another size.
        z = outputs(Guarded(model), images.sample(_IMAGES)).flatten().double()
        return [model, f"{(z * torch.linspace(1, 2, len(z))).norm():.4g}"]
    return [model]
