"""The recipe of hardening: its schedule, its augmentation, its adversary and its loss."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from gccs_plugin.adversarial.methods import pgd_examples
from gccs_plugin.adversarial.norms import NORMS, Ball

from ..data.dataset import ImagesInMemory, Split
from ..data.feed import correct
from ..defenses.defense import Defense
from ..defenses.parts import Context, Loss
from ..defenses.unused_options import Need, refuse_unmet_needs
from ..models.checkpoints import without_normalisation
from ..options.commands import HardenOptions
from ..options.sections import OPTIMIZERS, Schedule, Training
from ..training.augmentation import augment
from ..training.defaults import (
    fine_tuning_rate,
    fitted_batch_size,
    safe_augmentation,
    usual_precision,
)
from ..training.step import Replica
from ..training.trainer import configured_defenses, defense_schedule
from .model import TrainableCopy
from .sources import copied

# The adversary's last step is this many times eps, like the single step of Wong et al. (2020).
_LAST_STEP = 1.25
# That step exceeds the budget by at most this much for each value, since a large budget is already
# as much as the images can bear.
_MOST_EXCESS_PER_VALUE = 2.5 / 255


def overreaching_examples(model: nn.Module, ball: Ball, y: Tensor, steps: int) -> Tensor:
    """Run PGD, and let its last step leave the ball for images that are still classified correctly.

    A network fits a few training images with no margin to spare, and unseen images then fall short
    of the budget. The nearest relative is MMA training (Ding et al., 2020), which searches for a
    budget for each image.
    """
    # The attack runs in train mode. At this learning rate, batch norm's running statistics lag
    # behind the weights, so an attack through them would aim at another network.
    points = pgd_examples(model, ball, y, max(1, steps - 1), in_eval_mode=False)
    if steps == 1:
        return points
    x, eps, norm = ball.centre, ball.largest_eps, ball.norm
    z = model(points.requires_grad_())
    (gradient,) = torch.autograd.grad(cross_entropy(z, y), points)
    excess = min(_LAST_STEP, _MOST_EXCESS_PER_VALUE / norm.spread_evenly(eps, x[0].numel()))
    radii = torch.where(z.argmax(dim=1) == y, norm.scaled(eps, 1 + excess), eps)
    wider = Ball(x, radii.view(-1, 1, 1, 1), norm)
    return norm.step(wider, points.detach(), gradient, _LAST_STEP * eps)


class FeatureDistillation:
    """Keeps the features close to the original model's, which it learnt from far more images.

    The features are the input of the layer `head`. FARE (Schlarmann et al., 2024) trains on this
    distance alone, whereas here it is added to cross-entropy.
    """

    def __init__(self, model: nn.Module, head: str) -> None:
        self._original = copied(model).eval()
        self._heads = model.get_submodule(head), self._original.get_submodule(head)
        self._latest: list[Tensor] = []

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Record the features of each pass of either model, during the block."""

        # This is no method, since a copy of the model would copy its whole object with the hook.
        def keep(_layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            self._latest[:] = [inputs[0].to(torch.float32, copy=True)]

        trained, original = self._heads
        with trained.register_forward_pre_hook(keep), original.register_forward_pre_hook(keep):
            yield

    def distance(self, x: Tensor) -> Tensor:
        """Return the relative distance of the latest features from the original ones for `x`."""
        trained = self._latest.pop()
        with torch.no_grad():
            self._original(x)
        original = self._latest.pop()
        return (trained - original).square().mean() / original.square().mean().clamp_min(1e-12)


# Training sees about this many images in all, within these limits on the epochs. So its time is
# similar for most small data sets, and grows with a large one.
_IMAGES_SEEN, _LEAST_EPOCHS, _MOST_EPOCHS = 22_500, 10, 100
# More steps make a stronger adversary, but each costs a forward and a backward pass.
ATTACK_STEPS = 2
# Warps are used if the model keeps this much of its lead over guessing on so many warped images.
_KEPT_UNDER_WARPS, _WARPED_IMAGES = 0.6, 200


@dataclass(frozen=True)
class Ingredients:
    """Holds what the recipe adds to plain PGD-AT. No option sets these, but an ablation does.

    Attributes:
        rate_factor: The learning rate, as a multiple of plain fine-tuning's. It is higher because
            robust features lie far from the ones that the model has.
        feature_weight: The weight of the feature distillation in the loss.
        overreaches: Whether the adversary's last step may exceed the budget.
        ramp: The share of the run over which eps rises from zero.
        warps: Whether the images may be zoomed, turned and varied in colour.
    """

    rate_factor: float = 3
    feature_weight: float = 10
    overreaches: bool = True
    ramp: float = 0.25
    warps: bool = True


class Recipe:
    """Holds a training schedule and a loss, which are fitted to the model and its images.

    Any flag that was given overrides the schedule, and `--defense` replaces the loss.
    """

    def __init__(
        self, trainable: TrainableCopy, options: HardenOptions, ingredients: Ingredients
    ) -> None:
        self.trainable, self.ingredients = trainable, ingredients
        self.schedule = _fitted_schedule(trainable, options, ingredients)
        self.eps = options.eps or trainable.opened.data.usual_eps
        self.norm = NORMS[options.norm]()
        # The input of this layer stays close to the original model's.
        self.head = trainable.head if ingredients.feature_weight else None
        self.defense = _checked_defense(options.defense, options) if options.defense else None
        self.name, usual_steps = "default", ATTACK_STEPS
        if self.defense:
            self.name, usual_steps = self.defense.name, Training().train_attack_steps
            self.schedule = defense_schedule(self.schedule, self.defense)
        self.attack_steps = options.train_attack_steps or usual_steps
        self._done = 0.0

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that have an effect, for the record and for the key of the stored work."""
        shared = self.schedule.model_dump() | {"attack_steps": self._steps_taken}
        if defense := self.defense:
            own = {"options": defense.options, "settings": defense.settings_texts}
            return shared | {"defense": defense.identity} | own
        ingredients = self.ingredients
        return shared | {
            "feature_weight": ingredients.feature_weight if self.head else 0,
            "overreaches": ingredients.overreaches and self.attack_steps > 1,
            "ramp": ingredients.ramp,
        }

    @property
    def _steps_taken(self) -> int | None:
        """The adversary's steps. A defense may have its own number, or no known adversary."""
        if self.defense is None:
            return self.attack_steps
        for part in self.defense.parts:
            if part.is_adversarial:
                return getattr(part, "steps", None) or self.attack_steps
        return None

    @contextmanager
    def prepared_loss(self, replica: Replica) -> Iterator[Loss]:
        """Yield the loss. The copy must have its original weights, since those are distilled."""
        if self.defense:
            yield self.defense.loss(self._context(replica))
            return
        distillation = FeatureDistillation(self.trainable.model, self.head) if self.head else None
        with distillation.listening() if distillation else nullcontext():
            yield partial(self._loss, distillation)

    def _loss(
        self, distillation: FeatureDistillation | None, model: nn.Module, x: Tensor, y: Tensor
    ) -> Tensor:
        ingredients = self.ingredients
        eps_factor = min(1, self._done / ingredients.ramp) if ingredients.ramp else 1
        ball = Ball(x, self.norm.scaled(self.eps, eps_factor), self.norm)
        if ingredients.overreaches:
            attacked = overreaching_examples(model, ball, y, self.attack_steps)
        else:
            attacked = pgd_examples(model, ball, y, self.attack_steps, in_eval_mode=False)
        loss = cross_entropy(model(attacked), y)
        if distillation:
            loss = loss + ingredients.feature_weight * distillation.distance(x)
        return loss

    def advance(self, done: float) -> None:
        """Note the share of the run that is done, which sets the present budget."""
        self._done = done

    def _context(self, replica: Replica) -> Context:
        counts = self.trainable.train.labels.bincount().to(self.trainable.device)
        weight = None if replica.is_alone else lambda: replica.weight
        context = Context(self.eps, self.norm, self.attack_steps, class_counts=counts)
        return replace(context, part_weight=weight)

    def __str__(self) -> str:
        if (steps := self._steps_taken) is None:
            return str(self.schedule)
        return f"{self.schedule}, and an adversary of {steps} steps"


def _checked_defense(name: str, options: HardenOptions) -> Defense:
    (defense,) = configured_defenses([name], options)
    defense.refuse_options(("grid", "title", "model", "normalization", "transform"), "gccs harden")
    has_adversary = defense.has_own_loss or any(part.is_adversarial for part in defense.parts)
    refuse_unmet_needs(
        options, [Need(["train_attack_steps"], has_adversary, f"{name} has no attack")]
    )
    return defense


def hardening_epochs(images: int) -> int:
    """Return the default number of epochs for a training set of this size."""
    return min(max(round(_IMAGES_SEEN / images), _LEAST_EPOCHS), _MOST_EPOCHS)


def _fitted_schedule(
    trainable: TrainableCopy, options: HardenOptions, ingredients: Ingredients
) -> Schedule:
    images, network = trainable.train, without_normalisation(trainable.opened.source.network)
    fitted = options.with_defaults(
        epochs=hardening_epochs(len(images)),
        batch_size=fitted_batch_size(len(images)),
        learning_rate=ingredients.rate_factor * fine_tuning_rate(network, options.optimizer),
        weight_decay=OPTIMIZERS[options.optimizer][1],
        augmentation=_augmentation(trainable) if ingredients.warps else safe_augmentation(images),
        precision=usual_precision(images.shape, trainable.device, options.model),
    )
    return Schedule.of(fitted)


def _augmentation(trainable: TrainableCopy) -> str:
    """Choose warps, unless the model's answers show that size or colour decides the class."""
    kind = safe_augmentation(trainable.train)
    if kind == "none":
        return kind
    images, warps = trainable.train.sample(_WARPED_IMAGES), kind.replace("crop", "warp")
    x = augment(images.tensors()[0], warps, torch.Generator().manual_seed(0))
    chance = 1 / len(images.labels.unique())
    torch.manual_seed(0)  # Every process must decide alike, even for a model with random outputs.
    plain, warped = (
        float(correct(trainable.model, split).double().mean()) - chance
        for split in (images, Split.whole(ImagesInMemory(x), images.labels))
    )
    return warps if warped >= _KEPT_UNDER_WARPS * plain else kind
