"""The ways to harden a model: a strong one, and a gentle one for where that fails."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from gccs_plugin.adversarial_training.methods import pgd_at, pgd_examples, plain_step
from gccs_plugin.threat_models.norms import NORMS, Ball, Norm

from ..data import ImagesInMemory, Split, correct
from ..defenses import Context, Defense, Loss
from ..experiment import OPTIMIZERS, HardenCommand, Schedule, Training
from ..models import without_normalisation
from ..training import (
    Replica,
    augment,
    configured_rows,
    fine_tuning_rate,
    fitted_batch_size,
    row_schedule,
    safe_augmentation,
    usual_precision,
)
from ._loss import Anchor, overreaching_examples
from ._subject import Subject

_IMAGES_SEEN, _LEAST_EPOCHS, _MOST_EPOCHS = 22_500, 10, 100
ATTACK_STEPS = 2
_GENTLE_RATE, _GENTLE_CLEAN_SHARE = 0.25, 0.5
# Warps are used if the model keeps this much of its lead over guessing on so many warped images.
_KEPT_UNDER_WARPS, _WARPED_IMAGES = 0.6, 200


@dataclass(frozen=True)
class Ingredients:
    """What the recipe adds to plain PGD-AT. No option sets them. A study leaves each out."""

    rate_factor: float = 3  # On the rate of plain fine-tuning, since robust features are others.
    feature_weight: float = 10
    overreaches: bool = True
    ramp: float = 0.25  # The share of the run over which eps rises from zero.
    warps: bool = True
    first_lag: float = 3  # In a blend, the power on the given weights' share of the first filters.


@dataclass
class Recipe:
    name: str
    schedule: Schedule
    eps: float
    norm: Norm
    attack_steps: int
    ingredients: Ingredients
    head: str | None  # The layer whose input stays close to the given model's.
    clean_share: float = 0.0
    defense: Defense | None = None  # A table's loss, in place of the recipes' own.
    _done: float = 0.0

    @property
    def settings(self) -> dict[str, Any]:
        """Only what has an effect."""
        shared = self.schedule.model_dump() | {"attack_steps": self._steps_taken}
        if defense := self.defense:
            own = {"options": defense.options, "settings": defense.settings_texts}
            return shared | {"defense": defense.identity} | own
        parts = self.ingredients
        return shared | {
            "clean_share": self.clean_share,
            "feature_weight": parts.feature_weight if self.head else 0,
            "overreaches": parts.overreaches and self.attack_steps > 1,
            "ramp": parts.ramp,
        }

    @property
    def _steps_taken(self) -> int | None:
        """A row may have its own number, or no adversary that we know of."""
        if self.defense is None:
            return self.attack_steps
        adversaries = (part for part in self.defense.parts if part.is_adversarial)
        return next((getattr(one, "steps", None) or self.attack_steps for one in adversaries), None)

    @contextmanager
    def prepared_loss(self, subject: Subject, replica: Replica) -> Iterator[Loss]:
        """The subject must have its given weights."""
        if self.defense:
            yield self.defense.loss(self._context(subject, replica))
            return
        anchor = Anchor(subject.model, self.head) if self.head else None
        with anchor.listening() if anchor else nullcontext():
            yield partial(self._loss, anchor)

    def _loss(self, anchor: Anchor | None, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        parts = self.ingredients
        risen = min(1, self._done / parts.ramp) if parts.ramp else 1
        ball = Ball(x, self.norm.scaled(self.eps, risen), self.norm)
        step = plain_step(cross_entropy)
        adversary = partial(pgd_examples, steps=self.attack_steps, in_eval_mode=False)
        if parts.overreaches:
            adversary = partial(overreaching_examples, steps=self.attack_steps)
        loss = pgd_at(model, ball, y, step, adversary).loss
        if anchor:
            loss = loss + parts.feature_weight * anchor.distance(x)
        return loss.lerp(step(model, x, y).loss, self.clean_share) if self.clean_share else loss

    def advance(self, done: float) -> None:
        self._done = done

    def _context(self, subject: Subject, replica: Replica) -> Context:
        counts = subject.train.labels.bincount().to(subject.device)
        weight = None if replica.is_alone else lambda: replica.weight
        context = Context(self.eps, self.norm, self.attack_steps, class_counts=counts)
        return replace(context, part_weight=weight)

    def __str__(self) -> str:
        steps = self._steps_taken
        return (
            f"{self.schedule}, and an adversary of {steps} steps" if steps else str(self.schedule)
        )


def recipes_for(
    subject: Subject, options: HardenCommand, eps: float, ingredients: Ingredients
) -> list[Recipe]:
    """A flag holds for every recipe."""
    schedule = Schedule.of(_with_defaults(subject, options, ingredients))
    given, steps = options.model_fields_set, options.train_attack_steps or ATTACK_STEPS
    head = subject.layers.head if ingredients.feature_weight else None
    norm = NORMS[options.norm]()
    strong = Recipe("strong", schedule, eps, norm, steps, ingredients, head)
    if options.defense:
        return [_with_defense(strong, options.defense, options)]
    if "learning_rate" not in given:
        schedule = schedule.but(learning_rate=_GENTLE_RATE * schedule.learning_rate)
    gentle = replace(strong, name="gentle", schedule=schedule)
    return [strong, replace(gentle, clean_share=_GENTLE_CLEAN_SHARE)]


def _with_defense(recipe: Recipe, name: str, options: HardenCommand) -> Recipe:
    (defense,) = configured_rows([name], options)
    defense.refuse_options(("grid", "title", "model", "normalization", "transform"), "gccs harden")
    return replace(
        recipe,
        name=defense.name,
        schedule=row_schedule(recipe.schedule, defense),
        attack_steps=options.train_attack_steps or Training().train_attack_steps,
        defense=defense,
    )


def hardening_epochs(images: int) -> int:
    return min(max(round(_IMAGES_SEEN / images), _LEAST_EPOCHS), _MOST_EPOCHS)


def _with_defaults(subject: Subject, options: HardenCommand, parts: Ingredients) -> HardenCommand:
    images, network = subject.train, without_normalisation(subject.opened.source.network)
    return options.with_defaults(
        epochs=hardening_epochs(len(images)),
        batch_size=fitted_batch_size(len(images)),
        learning_rate=parts.rate_factor * fine_tuning_rate(network, options.optimizer),
        weight_decay=OPTIMIZERS[options.optimizer][1],
        augmentation=_augmentation(subject) if parts.warps else safe_augmentation(images),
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
