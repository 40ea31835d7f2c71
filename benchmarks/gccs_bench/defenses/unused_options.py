"""Refusing an option that would have no effect, since what it acts on is not in the command."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ..data.dataset import DataSplits
from ..options.commands import TrainingCommand
from ..options.parsing import flag_name
from ..options.presets import PRESETS
from ..options.sections import Command, FileFormat, Training
from .defense import Defense
from .parts import TRADES, NoisyFGSM, PGDTraining


@dataclass(frozen=True)
class Need:
    """Describes a condition without which some options have no effect.

    Attributes:
        lack: What is missing if it is not met, in words that follow "since".
        switches: The options that decide whether it is met.
    """

    options: Collection[str]
    is_met: bool
    lack: str
    switches: Collection[str] = ("defenses", "defense")


def refuse_unmet_needs(options: Command, needs: Iterable[Need]) -> None:
    """Raise ValueError if the user gave an option whose need is not met.

    A flag may switch off a part of a config file or of a preset, as for a quick trial run. The
    options that those give for that part are then no mistake.
    """
    preset = PRESETS[name].options if (name := vars(options).get("preset")) else {}
    given = {key for key in options.model_fields_set if vars(options)[key] != preset.get(key)}
    for need in (need for need in needs if not need.is_met):
        is_switched_off = bool(options.overriding & set(need.switches))
        for name in sorted(given & set(need.options)):
            if name in options.overriding or not is_switched_off:
                raise ValueError(f"--{flag_name(name)} would have no effect, since {need.lack}.")


def needs_of_data(data: DataSplits, *, reads_other_files: bool) -> Iterator[Need]:
    """Yield the conditions under which the options that describe the data have an effect."""
    is_built_in = data.is_built_in(data.name)
    yield Need(
        ["data_dir"],
        is_built_in and data.name != "digits",
        f"{data.name} is not one of torchvision's data sets (--dataset names the data)",
        ["dataset"],
    )
    yield Need(
        FileFormat.model_fields,
        reads_other_files or not is_built_in,
        f"{data.name} is built in",
        ["dataset"],
    )


def needs_of_defenses(setup: Training, trained: Sequence[Defense]) -> Iterator[Need]:
    """Yield the conditions under which the training options have an effect.

    `trained` has every defense that is trained.
    """
    parts = [part for defense in trained for part in defense.parts]
    yield Need(
        ["fine_tune_epochs"],
        any(defense.fine_tuned for defense in trained),
        "no defense is fine-tuned",
    )
    yield Need(
        ["train_attack_steps"],
        any(isinstance(part, PGDTraining | TRADES) and part.steps is None for part in parts),
        "no defense has pgd-at or trades, without steps of its own",
    )
    yield Need(
        ["train_attack_mode"],
        any(isinstance(part, PGDTraining | NoisyFGSM) for part in parts),
        "no defense has pgd-at or n-fgsm",
    )
    yield Need(
        ["gccs_cross_entropy", "gccs_target"],
        any(defense.is_gccs for defense in trained),
        "no defense has the GCCS loss",
    )
    yield Need(
        ["head"],
        any(defense.network.model is None for defense in trained),
        "no defense trains --model",
    )
    yield Need(
        ["pretrained"],
        any(":" not in (defense.network.model or "") for defense in trained),
        "no defense trains a timm model",
    )
    yield Need(
        ["normalization"],
        any(defense.network.normalization in (None, setup.normalization) for defense in trained),
        "every defense has a normalization of its own",
    )
    for name in ("learning_rate", "weight_decay"):
        is_used = any(getattr(defense, name) is None for defense in trained)
        yield Need([name], is_used, f"every defense has a {name.replace('_', ' ')} of its own")
    yield Need(["nesterov"], setup.optimizer != "adamw", "the optimiser is adamw", ["optimizer"])


def refuse_moot_training(
    options: TrainingCommand, setup: Training, data: DataSplits, stages: Sequence[Defense]
) -> None:
    """Refuse the options that would have no effect on `gccs train`."""
    has_threat = setup.best_robust_epoch or any(stage.uses_threat for stage in stages)
    needs = [
        *needs_of_data(data, reads_other_files=bool(options.validation_set)),
        *needs_of_defenses(setup, stages),
        Need(
            ["eps", "norm"],
            has_threat,
            f"{stages[-1].name} has no adversary (gccs-robust and pgd-at have one)",
        ),
        Need(["model"], stages[0].network.model is None, "the defense has a model of its own"),
        Need(
            ["balanced", "validation_set"],
            setup.best_epoch,
            "nothing is selected without --best-epoch",
            ["best_epoch"],
        ),
    ]
    refuse_unmet_needs(options, needs)
