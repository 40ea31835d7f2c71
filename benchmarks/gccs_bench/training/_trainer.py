"""From a defense, a data set and a seed to a trained model."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

import torch

import gccs_plugin
from gccs_plugin import GCCSClassifier
from gccs_plugin.threat_models.norms import NORMS, Linf

from ..data import Dataset, Regime, Split
from ..defenses import Context, Defense, Loss
from ..models import build_network
from ._loop import Outcome, correct, train
from ._replica import Replica
from ._schedule import Schedule
from ._selection import RobustScore, accuracy

VALIDATION_SHARE = 0.1


@dataclass(frozen=True)
class Setup:
    """All that the rows of one table share in training."""

    model: str
    schedule: Schedule
    eps: float
    fine_tune_epochs: int = 1
    pretrained: bool = False
    attack_steps: int = 7
    gccs_cross_entropy: float = 0.0
    best_epoch: bool = False
    train_images: int | None = None
    norm: str = field(default=Linf.name, repr=False)  # `gccs train` names its snapshots by repr.
    regime: Regime = field(default=Regime(), repr=False)
    weight_averaging: float = field(default=0, repr=False)  # A share of the run.
    robust_epoch: bool = field(default=False, repr=False)  # What `best_epoch` goes by.
    balanced: bool = field(default=False, repr=False)  # Whether validation weighs classes evenly.

    def beyond_repr(self) -> list[object]:
        """Only what is given, so that earlier snapshots keep their names."""
        hidden = (one for one in fields(self) if not one.repr)
        given = {one.name: vars(self)[one.name] for one in hidden}
        return [
            value if name == "norm" else {name: value}
            for name, value in given.items()
            if value != getattr(Setup, name)
        ]


@dataclass(frozen=True)
class Trainer:
    data: Dataset
    setup: Setup
    device: torch.device
    replica: Replica = field(default_factory=Replica)

    def untrained(self, defense: Defense, seed: int) -> GCCSClassifier:
        """Baselines sit in the same container, so every row has one structure and scaling."""
        torch.manual_seed(seed)
        classes = len(self.data.class_names)
        network = build_network(self.setup.model, self.data.shape, classes, self.setup.pretrained)
        options = {"normalize": self.data.statistics, "input_shape": self.data.shape}
        # A factory may ignore num_classes, so there every objective gets a new head.
        keep_head = defense.keeps_head and _has_outputs(network, self.data)
        model = gccs_plugin.wrap(network, classes, keep_head=keep_head, **options)  # type: ignore[arg-type]
        return model.to(self.device)

    def splits(self, seed: int = 0) -> tuple[Split, Split | None]:
        """The images to train on, and those that choose the epoch."""
        return self.with_validation(seed) if self.setup.best_epoch else (self._drawn(seed), None)

    def with_validation(self, seed: int, fold: int = 0) -> tuple[Split, Split]:
        images, given = self._drawn(seed), self.data.validation
        return images.hold_out(VALIDATION_SHARE, fold) if given is None else (images, given)

    def _drawn(self, seed: int) -> Split:
        setup, classes = self.setup, len(self.data.class_names)
        return setup.regime.draw(self.data.train, setup.train_images, classes, seed)

    def _epoch_score(self, validation: Split) -> Callable[[torch.nn.Module], float]:
        setup, decoders = self.setup, self.replica.decoders
        if setup.robust_epoch:
            return RobustScore(validation, setup.eps, NORMS[setup.norm](), setup.balanced)
        return lambda model: accuracy(
            correct(model, validation, decoders), validation.labels, setup.balanced
        )

    def schedule(self, defense: Defense) -> Schedule:
        """The table's, with whatever the row has of its own."""
        shared, decay = self.setup.schedule, defense.weight_decay
        if decay is None:
            factor = defense.decay_factor
            decay = shared.weight_decay * (1 if factor is None else factor)
        return replace(
            shared,
            epochs=self.setup.fine_tune_epochs if defense.fine_tuned else shared.epochs,
            learning_rate=defense.learning_rate or shared.learning_rate,
            weight_decay=decay,
        )

    def settings_text(self, defense: Defense) -> str:
        shared, own = self.setup.schedule, self.schedule(defense)
        texts = defense.settings_texts
        if own.learning_rate != shared.learning_rate:
            texts.append(_over("rate", own.learning_rate, shared.learning_rate))
        return ", ".join([*texts, _over("decay", own.weight_decay, shared.weight_decay)])

    def loss(self, defense: Defense, images: Split) -> Loss:
        setup, replica = self.setup, self.replica
        counts = images.labels.bincount(minlength=len(self.data.class_names)).to(self.device)
        norm, weight = NORMS[setup.norm](), None if replica.is_alone else lambda: replica.weight
        return defense.loss(
            Context(setup.eps, norm, setup.attack_steps, setup.gccs_cross_entropy, counts, weight)
        )

    def fit(
        self,
        defense: Defense,
        seed: int,
        *,
        start: GCCSClassifier | None = None,
        images: Split | None = None,
        validation: Split | None = None,
        epochs: float | None = None,
        snapshot: Path | None = None,
        after_epoch: Callable[[torch.nn.Module], object] | None = None,
    ) -> tuple[GCCSClassifier, Outcome]:
        """`start` is the cross-entropy model for a fine-tuned defense; it is not changed."""
        schedule = self.schedule(defense)
        schedule = replace(schedule, epochs=epochs or schedule.epochs)
        model = self.untrained(defense, seed) if start is None else copy.deepcopy(start)
        model.head.simplex = defense.simplex(model.num_classes)
        images, validation = self.splits(seed) if images is None else (images, validation)
        outcome = train(
            model,
            self.loss(defense, images),
            images,
            schedule,
            seed,
            score=self._epoch_score(validation) if validation and self.setup.best_epoch else None,
            averaging=self.setup.weight_averaging,
            snapshot=snapshot,
            label=defense.name,
            replica=self.replica,
            after_epoch=after_epoch,
        )
        return model, outcome


def _over(name: str, value: float, shared: float) -> str:
    return f"{name} × {value / shared:g}" if shared else f"{name} {value:g}"


@torch.no_grad()
def _has_outputs(network: torch.nn.Module, data: Dataset) -> bool:
    try:
        z = copy.deepcopy(network).eval()(torch.zeros(1, *data.shape))
    except (RuntimeError, AssertionError):
        return False  # wrap runs it again, and explains the failure.
    return getattr(z, "shape", None) == (1, len(data.class_names))
