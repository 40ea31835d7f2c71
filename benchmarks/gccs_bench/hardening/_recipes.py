"""The ways to harden a model: a strong one, and a gentle one for where that fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from gccs_plugin.threat_models.norms import NORMS, Ball, Norm
from gccs_plugin.torch_guards.modules import in_mode

from ..data import ImagesInMemory, Split, correct
from ..defenses import Context, Defense, Loss
from ..experiment import OPTIMIZERS, HardenCommand, Schedule, Training
from ..training import (
    Replica,
    augment,
    configured_rows,
    fine_tuning_rate,
    fitted_batch_size,
    rate_factor,
    safe_augmentation,
    usual_precision,
)
from ._loss import Anchor, hardening_loss
from ._subject import Subject

_IMAGES_SEEN, _LEAST_EPOCHS, _MOST_EPOCHS = 22_500, 10, 100
_RATE_FACTOR = 3  # On the rate of plain fine-tuning, since robust features are other features.
ATTACK_STEPS = 2
_RAMP = 0.25  # The share of the run over which eps rises from zero.
_FADED_TO = 0.2
_GENTLE_RATE, _GENTLE_CLEAN_SHARE = 0.25, 0.5
# Warps are used if the model keeps this much of its lead over guessing on so many warped images.
_KEPT_UNDER_WARPS, _WARPED_IMAGES = 0.6, 200


@dataclass
class Recipe:
    name: str
    schedule: Schedule
    eps: float
    norm: Norm
    attack_steps: int
    faded_to: float = 1.0  # What the run leaves of the given weights before a batch norm.
    clean_share: float = 0.0
    defense: Defense | None = None  # A table's loss, in place of the recipes' own.
    _done: float = 0.0
    _steps: int = 1
    _fading: list[Tensor] = field(default_factory=list)

    @property
    def settings(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("attack_steps", "faded_to", "clean_share")}
        given = {"defense": self.defense.identity} if self.defense else {}
        return self.schedule.model_dump() | own | given

    @contextmanager
    def prepared_loss(self, subject: Subject, replica: Replica) -> Iterator[Loss]:
        """The subject must have its given weights."""
        self._steps = self.schedule.epochs * self.schedule.steps_per_epoch(len(subject.train))
        self._fading = _before_batch_norm(subject.network)
        if self.defense:
            yield self.defense.loss(self._context(subject, replica))
            return
        anchor = Anchor(subject.opened.model)

        def loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
            eps = self.norm.scaled(self.eps, min(1, self._done / _RAMP))
            ball = Ball(x, eps, self.norm)
            return hardening_loss(model, ball, y, self.attack_steps, anchor, self.clean_share)

        with anchor.listening():
            yield loss

    @torch.no_grad()
    def advance(self, done: float) -> None:
        """Shrinking these weights changes no output, but lets the updates outweigh what was there.

        That removes the directions that no training image uses, and that an attacker would.
        """
        self._done = done
        if self._fading and self.faded_to < 1:
            # In step with the learning rate, whose factor has a mean of a half.
            torch._foreach_mul_(
                self._fading, self.faded_to ** (2 * rate_factor(done) / self._steps)
            )

    def _context(self, subject: Subject, replica: Replica) -> Context:
        counts = subject.train.labels.bincount(minlength=subject.opened.outputs).to(subject.device)
        weight = None if replica.is_alone else lambda: replica.weight
        context = Context(self.eps, self.norm, self.attack_steps, class_counts=counts)
        return replace(context, part_weight=weight)

    def __str__(self) -> str:
        return f"{self.schedule}, and an adversary of {self.attack_steps} steps"


def recipes_for(subject: Subject, options: HardenCommand, eps: float) -> list[Recipe]:
    """A flag holds for every recipe."""
    schedule, norm = Schedule.of(_with_defaults(subject, options)), NORMS[options.norm]()
    given, steps = options.model_fields_set, options.train_attack_steps or ATTACK_STEPS
    # Under SGD, smaller weights would raise the effective rate by the square.
    fades = options.optimizer == "adamw" and "weight_decay" not in given
    strong = Recipe("strong", schedule, eps, norm, steps, _FADED_TO if fades else 1.0)
    if options.defense:
        (defense,) = configured_rows([options.defense], options)
        defense.refuse_options(
            ("grid", "title", "model", "normalization", "transform"), "gccs harden"
        )
        steps = options.train_attack_steps or Training().train_attack_steps
        return [replace(strong, name=defense.name, attack_steps=steps, defense=defense)]
    if "learning_rate" not in given:
        schedule = schedule.but(learning_rate=_GENTLE_RATE * schedule.learning_rate)
    return [strong, Recipe("gentle", schedule, eps, norm, steps, clean_share=_GENTLE_CLEAN_SHARE)]


def hardening_epochs(images: int) -> int:
    return min(max(round(_IMAGES_SEEN / images), _LEAST_EPOCHS), _MOST_EPOCHS)


def _with_defaults(subject: Subject, options: HardenCommand) -> HardenCommand:
    images = subject.train
    return options.with_defaults(
        epochs=hardening_epochs(len(images)),
        batch_size=fitted_batch_size(len(images)),
        learning_rate=_RATE_FACTOR * fine_tuning_rate(subject.network, options.optimizer),
        weight_decay=OPTIMIZERS[options.optimizer][1],
        augmentation=_augmentation(subject),
        precision=usual_precision(images.shape, subject.device, options.model),
    )


def _augmentation(subject: Subject) -> str:
    """Warps, unless the model's answers show that a size or a colour makes the class."""
    kind = safe_augmentation(subject.train)
    if kind == "none":
        return kind
    images, warps = subject.train.sample(_WARPED_IMAGES), kind.replace("crop", "warp")
    x = augment(images.tensors()[0], warps, torch.Generator().manual_seed(0))
    chance = 1 / len(images.labels.unique())
    torch.manual_seed(0)  # Every process must decide alike, even for a model with random outputs.
    plain, warped = (
        float(correct(subject.model, one).double().mean()) - chance
        for one in (images, Split.whole(ImagesInMemory(x), images.labels))
    )
    return warps if warped >= _KEPT_UNDER_WARPS * plain else kind


def _before_batch_norm(network: nn.Module) -> list[Tensor]:
    with in_mode(network, training=True):
        return [
            layer.weight
            for layer, following in pairwise(network.modules())
            if isinstance(layer, nn.Conv2d) and isinstance(following, nn.BatchNorm2d)
            if following.training  # Frozen statistics would not make up for the shrinking.
        ]
