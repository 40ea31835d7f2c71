"""The base class of attacks, and `perturb`, which runs one and checks its result."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from gccs_plugin._support.checks import check_count, describe
from gccs_plugin._support.networks import placement

from ..checks import AttackError, Threat, check_finite, checked_images, checked_labels
from ..gradients import gradient_failure
from ..guard import Guarded, under_attack
from ..memory import BatchSize, batch_limit, is_out_of_memory

# A curve's budgets are these multiples of eps. Each nonzero one costs a run of the attack.
_CURVE_FACTORS = (0, 0.25, 0.5, 1, 1.5, 2)


class Attack(ABC):
    """Describes an attack that the table and `attack` can run.

    A subclass needs `name`, `title` and `run`. If it is a dataclass, its fields are its options.
    """

    name: str
    title: str
    norms: tuple[str, ...] | None = None  # The norms that it supports. None means all.
    targeted = False  # If so, `run` gets targets in place of the labels.
    needs_gradient = False
    has_own_budget = False  # If so, it gets fewer images, and robust accuracy leaves it out.
    has_curve = True
    makes_own_batches = False  # If so, `run` gets all the images at once.
    needs_rehearsal = True  # A table tries it on two images before it trains anything.
    flags: ClassVar[tuple[str, ...]] = ()  # The options that also have a flag on the command line.

    @abstractmethod
    def run(self, model: Guarded, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
        """Return adversarial examples for one batch. The global generators are seeded."""

    def threat(self, asked: Threat, values: int) -> Threat:
        """Return the threat model for images of this many values, or refuse its norm."""
        if self.norms is not None and asked.norm.name not in self.norms:
            raise ValueError(
                f"{self.name} is an attack for {' or '.join(self.norms)}, and the norm here is "
                f"{asked.norm.name}."
            )
        return asked

    def check(self, num_classes: int) -> None:  # noqa: B027
        """Raise an error before any training if the attack could not run after it."""

    def settings(self, threat: Threat) -> dict[str, Any]:
        """Return every setting that the result depends on, as JSON values."""
        return dict(vars(self))

    @property
    def label(self) -> str:
        """Return the title, with the library's name where two attacks share a title."""
        return self.title

    def describe(self, threat: Threat) -> str:
        """Return the settings in words, for the notes under a table."""
        settings = self.settings(threat).items()
        texts = (f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in settings)
        return ", ".join(texts) or "no options"

    def packages(self) -> tuple[str, ...]:
        """Name the optional packages whose versions are recorded with the result."""
        return ()

    def groups(self, labels: Tensor) -> list[Tensor]:
        """Return the indices of each group of images that may share a batch."""
        return [torch.arange(len(labels))]

    @staticmethod
    def curve_budgets(threat: Threat, values: int) -> list[float]:
        """Return the budgets at which the curve of accuracy against eps is measured."""
        largest = threat.norm.diameter(values)
        budgets = (threat.norm.scaled(threat.eps, factor) for factor in _CURVE_FACTORS)
        return sorted({float(min(largest, eps)) for eps in budgets})


@contextmanager
def failures_named(name: str) -> Iterator[None]:
    """Turn any failure of a toolkit's or a user's code into an AttackError that names it."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:400]
        raise AttackError(f"{name} failed with {type(error).__name__}: {cause}") from error


def perturb(
    attack: Attack,
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    threat: Threat,
    *,
    seed: int = 0,
    batch_size: int = 128,
    target: Tensor | int | None = None,
) -> Tensor:
    """Run an attack and check its examples. The model and the random state stay as they were."""
    batch_size, seed = check_count("batch_size", batch_size), check_count("seed", seed, 0)
    with under_attack(model, seed) as guarded, batch_limit(batch_size):
        images, device = checked_images(x), placement(guarded)[0]
        with torch.no_grad():
            num_classes = guarded(images[:1].to(device)).shape[1]
        labels = checked_labels(y, len(images), num_classes).cpu()
        attack.check(num_classes)
        if attack.targeted:
            labels = _targets(target, labels, num_classes, seed)

        adversarial, batch = images.clone(), BatchSize(batch_size)

        def attack_rows(group: Tensor, part: slice) -> None:
            rows = group[part]
            given = images[rows].to(device), labels[rows].to(device)
            adversarial[rows] = _checked_run(attack, guarded, *given, threat).to(adversarial.device)

        for group in attack.groups(labels) if threat.eps else ():
            if attack.makes_own_batches:
                attack_rows(group, slice(None))
            else:
                batch.map(partial(attack_rows, group), len(group))
        return adversarial


def _targets(target: Tensor | int | None, labels: Tensor, num_classes: int, seed: int) -> Tensor:
    if target is None:
        generator = torch.Generator().manual_seed(seed)
        shifts = torch.randint(1, num_classes, labels.shape, generator=generator)
        return (labels + shifts) % num_classes
    given = torch.as_tensor(target)
    given = given.expand(len(labels)) if given.ndim == 0 else given
    return checked_labels(given, len(labels), num_classes, "Targets").cpu()


def _checked_run(attack: Attack, model: Guarded, x: Tensor, y: Tensor, threat: Threat) -> Tensor:
    _check_outputs(model, x, "the clean images")
    if attack.needs_gradient and (cause := gradient_failure(model, x[:2])):
        raise ValueError(
            f"The model's outputs have no gradient with respect to the images ({cause}), so "
            f"{attack.name} cannot run. gccs_bench.audit has a gradient-free attack."
        )
    returned = attack.run(model, x.clone(), y.clone(), threat)
    if not isinstance(returned, Tensor | np.ndarray):
        raise AttackError(f"{attack.name} must return images; got {describe(returned)}.")
    adversarial = torch.as_tensor(returned).detach().to(x)
    threat.check(adversarial, x, attack.name)
    _check_outputs(model, adversarial, f"the images from {attack.name}")
    return adversarial


@torch.no_grad()
def _check_outputs(model: Guarded, x: Tensor, what: str) -> None:
    BatchSize(len(x)).map(lambda rows: check_finite(model(x[rows]), what), len(x))
