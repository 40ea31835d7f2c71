"""The options of each command."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from .parsing import check_known
from .presets import PRESETS
from .sections import (
    DATA_SETS,
    AttackImages,
    Command,
    Data,
    Device,
    Effort,
    GivenWeights,
    NormName,
    Processes,
    Sample,
    Schedule,
    Settings,
    Share,
    TrainImages,
    Training,
    Validation,
)
from .values import (
    Count,
    Flag,
    Location,
    NameOrPath,
    Names,
    NamesOrPaths,
    Number,
    Numbers,
    Repeats,
    Section,
    Seed,
    Seeds,
    Switch,
)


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
    """Holds the options that choose the attacks. A table records their resulting settings."""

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
        Number | None,
        Flag("the fraction of an image's values that JSMA may change (default: 0.05)", "SHARE"),
    ] = None


class TableOutput(Section):
    heading = "output"

    out: Annotated[
        Location | None,
        Flag("a folder (default: one in runs/, named after the settings)", "FOLDER", common=True),
    ] = None
    gain_over: Annotated[
        str | None,
        Flag("the defense that gains are measured from (default: cross-entropy)", "NAME"),
    ] = None
    tune_only: Annotated[
        Switch, Flag("print the selected hyperparameters, and leave the test images alone")
    ] = False
    retune: Annotated[Switch, Flag("tune the table in --out again, and keep the old results")] = (
        False
    )
    reaudit: Annotated[
        Switch, Flag("attack the rows in --out again from their checkpoints, and train nothing")
    ] = False
    overwrite: Annotated[Switch, Flag("replace the table that is in --out", common=True)] = False


class TrainingCommand(Command, Processes, Device, Validation, Training, Data):
    """Holds the options that `gccs table` and `gccs train` share."""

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

    defense: Annotated[
        str,
        Flag("the defense to train, such as gccs, gccs-robust or trades=6", "NAME", common=True),
    ] = "gccs"
    seed: Annotated[
        Seed, Flag("the seed of the initial weights and of the images' order", "N", common=True)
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
            "where the files go (default: the table's folder, if only one is given)",
            "FOLDER",
            common=True,
        ),
    ] = None
    overwrite: Annotated[
        Switch, Flag("replace the report's files, even those that gccs did not write", common=True)
    ] = False


class ModelAndData(GivenWeights, Data):
    heading = GivenWeights.heading

    model: Annotated[
        str | None,
        Flag("the network of those weights: any name that `gccs table` takes", "NAME", common=True),
    ] = None
    dataset: Annotated[NameOrPath, Flag(f"{DATA_SETS} (required)", "DATA", common=True)]
    trained_on: Annotated[
        NameOrPath | None,
        Flag(
            "the model's training images, which are left out of the test images",
            "FOLDER",
            common=True,
        ),
    ] = None


class AuditOutput(Section):
    heading = "output"

    out: Annotated[
        Location | None,
        Flag(
            "a folder for audit.json, the examples and a page that shows them",
            "FOLDER",
            common=True,
        ),
    ] = None
    overwrite: Annotated[Switch, Flag("replace an audit in --out, which is otherwise kept")] = False


class Gate(Section):
    """Holds the thresholds at which `gccs audit` exits with 1, for use in CI."""

    heading = "as a gate"

    baseline: Annotated[
        Location | None,
        Flag(
            "exit with 1 if an accuracy, or the smallest perturbations, are significantly below "
            "those of the audit saved there",
            "FOLDER",
            common=True,
        ),
    ] = None
    min_clean: Annotated[
        Share | None,
        Flag("exit with 1 if clean accuracy is below this fraction", "SHARE", common=True),
    ] = None
    min_robust: Annotated[
        Share | None,
        Flag("exit with 1 if robust accuracy is below this fraction", "SHARE", common=True),
    ] = None
    fail_on_warning: Annotated[Switch, Flag("exit with 1 if there is a warning")] = False


class AuditCommand(ModelAndData, Command, Device, Gate, AuditOutput):
    """Measure a model's robust accuracy, and warn if its robustness looks fake."""

    heading = "audit"
    positional = "target"
    also_common = ("mean", "std", "classes", "mask_other_classes")

    target: Annotated[
        NamesOrPaths,
        Flag(
            "a checkpoint, a file of weights, module:factory for a trained model, or a timm or "
            "Hugging Face name. Several are compared on the same images",
            "MODEL",
            common=True,
            argparse={"nargs": "+"},
        ),
    ]
    eps: Annotated[
        Numbers | None,
        Flag(
            "one budget or several, such as 2/255,8/255 (default: find each image's smallest "
            "perturbation, and draw the curve)",
            "EPS",
            common=True,
        ),
    ] = None
    norm: NormName = "linf"
    target_class: Annotated[
        str | None, Flag("an attack succeeds only if the model predicts this class", "NAME")
    ] = None
    effort: Effort = "standard"
    surrogate: Annotated[
        NameOrPath | None,
        Flag("a checkpoint or module:factory whose gradients the attacks also use", "MODEL"),
    ] = None
    attacks: Annotated[Literal["autoattack"] | None, Flag("also run reference AutoAttack")] = None
    attack_images: AttackImages = 1000
    sample: Sample = "random"
    batch_size: Annotated[
        Count | None, Flag("the most images in one call (default: chosen for the device)", "N")
    ] = None
    seed: Annotated[Seed, Flag("the seed of the attacks' random choices", "N")] = 0


class HardenOptions(ModelAndData, Command, Processes, Device, Validation, Schedule):
    """Holds the options that `gccs harden` and `gccs_bench.harden` share."""

    heading = "hardening"

    dataset: NameOrPath | None = None  # type: ignore[assignment]  # Python passes the images.
    eps: Annotated[
        Number | None,
        Flag(
            "the attacker's budget (default in linf: 0.1 for digits and mnist, else 8/255)",
            "EPS",
            common=True,
        ),
    ] = None
    norm: NormName = "linf"
    max_clean_drop: Annotated[
        Share,
        Flag("the clean accuracy, plain or balanced, that may be lost", "SHARE", common=True),
    ] = 0.03
    validation_set: Annotated[
        Location | None,
        Flag(
            "a folder or .npz that the model has not seen (default: half of the test images)",
            "PATH",
            common=True,
        ),
    ] = None
    hold_out: Annotated[Count | None, Flag("validate on this many of the test images", "N")] = None
    mask_other_classes: Annotated[
        Switch, Flag("drop the classes that the data lacks, so that they are never predicted")
    ] = False
    out: Location | None = None
    overwrite: Annotated[Switch, Flag("replace the weights in --out", common=True)] = False
    defense: Annotated[
        str | None, Flag("train with this loss in place of the recipe's, such as trades=6", "NAME")
    ] = None
    train_images: TrainImages = None
    train_attack_steps: Annotated[
        Repeats | None, Flag("steps of the attack in training (default: the recipe's)", "N")
    ] = None
    effort: Effort = "standard"
    attack_images: Annotated[Count, Flag("how many test images are attacked", "N")] = 250
    seed: Annotated[Seed, Flag("the seed of the images' order and the attacks", "N")] = 0


class HardenCommand(HardenOptions):
    """Fine-tune a trained model against an adversary, and audit it before and after."""

    heading = HardenOptions.heading
    positional = "target"
    also_common = AuditCommand.also_common

    target: Annotated[
        NameOrPath, Flag("any model that `gccs audit` takes. It is only read", "MODEL", common=True)
    ]
    dataset: Annotated[NameOrPath, Flag(f"{DATA_SETS} (required)", "DATA", common=True)]
    out: Annotated[
        Location, Flag("a folder for the weights and the report (required)", "FOLDER", common=True)
    ]
