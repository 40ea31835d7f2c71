"""The options of the commands that train from the start, and of `gccs report`."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from ._presets import PRESETS
from ._reading import check_known
from ._section import Flag, Section
from ._settings import Settings, Training
from ._shared import Command, Data, Device, GivenWeights, Processes, Validation
from ._values import Location, Names, NamesOrPaths, Number, Repeats, Seed, Seeds, Switch


class Rows(Section):
    heading = "rows"

    defenses: Annotated[
        Names,
        Flag(
            "slides, all, none, or names such as gccs+jacobian,trades=6 and module:function. The "
            "parts are cross-entropy, label-smoothing, balanced-softmax, gce, gccs, gccs-robust, "
            "mmc, jacobian, input-gradient, cross-lipschitz, trades, pgd-at, n-fgsm and awp",
            "NAMES",
            common=True,
        ),
    ] = ("slides",)
    checkpoint: Annotated[
        NamesOrPaths,
        Flag(
            "any model that `gccs audit` takes, as a row",
            "MODEL",
            common=True,
            argparse={"action": "append"},
        ),
    ] = ()
    seeds: Annotated[
        Seeds, Flag("how many seeds (default: 1), or a list such as 3,4", "N", common=True)
    ] = (0,)


class Attacks(Section):
    """The options that choose the attacks. A table records each attack's resulting settings."""

    heading = "attacks"

    attacks: Annotated[
        Names | None,
        Flag(
            "out of pgd, tgsm, jsma and autoattack; a class such as torchattacks/APGD or "
            "art/SquareAttack; or module:function (default: those of pgd,tgsm,jsma that have "
            "the norm)",
            "NAMES",
            common=True,
        ),
    ] = None
    toolkit: Annotated[
        Literal["art", "torchattacks"], Flag("the library that runs pgd, tgsm and jsma")
    ] = "art"
    steps: Annotated[Repeats, Flag("steps of the pgd attack", "N")] = 20
    pixel_budget: Annotated[
        Number | None, Flag("the share of values that JSMA changes (default: 0.05)", "SHARE")
    ] = None


class TableOutput(Section):
    heading = "output"

    out: Annotated[
        Location | None,
        Flag("a folder (default: one in runs/, named after the settings)", "FOLDER", common=True),
    ] = None
    gain_over: Annotated[
        str | None, Flag("the defense that gains are measured from (default: cross-entropy)", "ROW")
    ] = None
    tune_only: Annotated[
        Switch, Flag("print the selected hyperparameters, and leave the test images alone")
    ] = False
    retune: Annotated[Switch, Flag("tune the rows in --out again, and keep the old results")] = (
        False
    )
    reaudit: Annotated[
        Switch, Flag("attack the rows in --out again from their checkpoints, and train nothing")
    ] = False
    overwrite: Annotated[Switch, Flag("replace the table that is in --out", common=True)] = False


class TrainingCommand(Command, Processes, Device, Validation, Training, Data):
    """The options that `gccs table` and `gccs train` share."""

    heading = "hardware"

    cuda_graphs: Annotated[
        Switch, Flag("replay each step as a CUDA graph; no Python code may vary between steps")
    ] = False

    def with_preset(self) -> Self:
        """Return the options with the preset's values for those that were not given."""
        if self.preset is None:
            return self
        check_known("There is no preset", self.preset, PRESETS)
        known, options = type(self).model_fields, PRESETS[self.preset].options
        preset = {name: value for name, value in options.items() if name in known}
        if "optimizer" in self.model_fields_set and self.optimizer != preset["optimizer"]:
            preset.pop("learning_rate", None)
            preset.pop("weight_decay", None)
        return self.with_defaults(**preset)


class Experiment(TableOutput, GivenWeights, Attacks, Settings, TrainingCommand, Rows):
    """Train GCCS and the baseline defenses, attack them, and print the robustness table."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.tuning == "never" and (self.tune_only or self.retune):
            raise ValueError(
                "--tune-only and --retune need a stage of tuning; --tuning never has none"
            )
        if self.reaudit and (self.tune_only or self.retune or self.overwrite):
            raise ValueError("--reaudit does not go with --tune-only, --retune or --overwrite")
        if any(vars(GivenWeights.of(self)).values()) and not self.checkpoint:
            raise ValueError(
                "--mean, --std, --channel-order, --mask-other-classes and --weights-key describe "
                "a --checkpoint"
            )
        return self


class TrainCommand(TrainingCommand):
    """Train one defense and write a checkpoint."""

    heading = "defense and output"

    defense: Annotated[str, Flag("such as gccs, gccs-robust or trades=6", "NAME", common=True)] = (
        "gccs"
    )
    seed: Annotated[
        Seed, Flag("the seed of the first weights and of the images' order", "N", common=True)
    ] = 0
    out: Annotated[Location, Flag("the checkpoint file (required)", "FILE", common=True)]
    overwrite: Annotated[Switch, Flag("replace --out if it exists", common=True)] = False


class ReportCommand(Command):
    """Redraw a table's report without training, or join several tables into one."""

    heading = "report"
    positional = "results"

    results: Annotated[
        NamesOrPaths,
        Flag(
            "a table's folder, or its results.json; several are put side by side",
            "FOLDER",
            common=True,
            argparse={"nargs": "+"},
        ),
    ]
    rows: Annotated[
        Names, Flag("these rows alone, in this order, as in gccs,pgd-at", "NAMES", common=True)
    ] = ()
    columns: Annotated[
        Names,
        Flag(
            "out of clean, worst-case, gain, published, balanced-clean, balanced-worst-case and "
            "the attacks' names (default: the main ones, or clean,worst-case for several folders)",
            "NAMES",
            common=True,
        ),
    ] = ()
    out: Annotated[
        Location | None,
        Flag(
            "where the files go (default: the folder, if there is one alone)", "FOLDER", common=True
        ),
    ] = None
    overwrite: Annotated[
        Switch, Flag("replace files of the report's names, whoever wrote them", common=True)
    ] = False
