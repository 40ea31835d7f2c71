"""The ways to harden a model, from the strongest to the gentlest."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from gccs_plugin.threat_models.ascent import training_examples
from gccs_plugin.threat_models.norms import NORMS, Ball, Norm

from ..defenses import Context, Defense, Loss
from ..experiment import OPTIMIZERS, HardenCommand, Schedule, Training
from ..preparation import configured_rows, usual_precision, with_defaults
from ..training import Replica, fine_tuning_rate, fitted_batch_size, safe_augmentation
from ._subject import Subject

_IMAGES_SEEN, _LEAST_EPOCHS, _MOST_EPOCHS = 13_500, 10, 100
_RATE_FACTOR = 2  # On the rate of plain fine-tuning, since robust features are other features.
ATTACK_STEPS = 2
_RAMP = 0.4  # The share of the run over which eps rises from zero.
_LABEL_SMOOTHING = 0.1
# For each recipe: the factor on the learning rate, and the clean images' share of the loss.
_LADDER = {"strong": (1.0, 0.0), "balanced": (0.5, 0.5), "gentle": (0.15, 0.85)}


@dataclass
class Recipe:
    name: str
    schedule: Schedule
    eps: float
    norm: Norm
    attack_steps: int
    clean_share: float = 0.0
    defense: Defense | None = None  # A table's loss, in place of the recipes' own.
    done: float = 0.0

    @property
    def settings(self) -> dict[str, Any]:
        own = {"attack_steps": self.attack_steps, "clean_share": self.clean_share}
        given = {"defense": self.defense.identity} if self.defense else {}
        return self.schedule.model_dump() | own | given

    def advance(self, done: float) -> None:
        self.done = done

    def prepared_loss(self, subject: Subject, replica: Replica) -> Loss:
        if self.defense is None:
            return self._loss
        audited = subject.audited
        counts = subject.train.labels.bincount(minlength=audited.outputs).to(audited.device)
        weight = None if replica.is_alone else lambda: replica.weight
        context = Context(self.eps, self.norm, self.attack_steps, class_counts=counts)
        return self.defense.loss(replace(context, part_weight=weight))

    def _loss(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        criterion = partial(cross_entropy, label_smoothing=_LABEL_SMOOTHING)
        eps = self.norm.scaled(self.eps, min(1, self.done / _RAMP))
        # In train mode: at this rate, batch norm's running statistics lag behind the weights, and
        # an attack through them would aim at another network.
        ball, score = Ball(x, eps, self.norm), partial(cross_entropy, target=y)
        attacked = training_examples(model, ball, self.attack_steps, score, in_eval_mode=False)
        loss = criterion(model(attacked), y)
        return loss.lerp(criterion(model(x), y), self.clean_share) if self.clean_share else loss

    def __str__(self) -> str:
        return f"{self.schedule}, and an adversary of {self.attack_steps} steps"


def recipes_for(subject: Subject, options: HardenCommand, eps: float) -> list[Recipe]:
    """A flag holds for every recipe."""
    schedule, norm = Schedule.of(_with_defaults(subject, options)), NORMS[options.norm]()
    if options.defense:
        (defense,) = configured_rows([options.defense], options)
        steps = options.train_attack_steps or Training().train_attack_steps
        return [Recipe(defense.name, schedule, eps, norm, steps, defense=defense)]
    recipes = []
    for name, (factor, clean_share) in _LADDER.items():
        rate = schedule.learning_rate
        if "learning_rate" not in options.model_fields_set:
            rate *= factor
        steps = options.train_attack_steps or ATTACK_STEPS
        recipes.append(
            Recipe(name, schedule.but(learning_rate=rate), eps, norm, steps, clean_share)
        )
    return recipes


def hardening_epochs(images: int) -> int:
    return min(max(round(_IMAGES_SEEN / images), _LEAST_EPOCHS), _MOST_EPOCHS)


def _with_defaults(subject: Subject, options: HardenCommand) -> HardenCommand:
    images = subject.train
    return with_defaults(
        options,
        epochs=hardening_epochs(len(images)),
        batch_size=fitted_batch_size(len(images)),
        learning_rate=_RATE_FACTOR * fine_tuning_rate(subject.network, options.optimizer),
        weight_decay=OPTIMIZERS[options.optimizer][1],
        augmentation=safe_augmentation(images),
        precision=usual_precision(subject.shape, subject.audited.device, options.model),
    )
