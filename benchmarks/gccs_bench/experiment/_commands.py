"""Each command's options: its settings, and those that say what to run, where and how."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from ._section import Flag, Section
from ._settings import Effort, Norm, Settings, Share, Training
from ._values import (
    Classes,
    Count,
    Location,
    Locations,
    NameOrPath,
    Names,
    NamesOrPaths,
    Number,
    Numbers,
    PerChannel,
    Repeats,
    Seed,
    Seeds,
    Size,
    Switch,
    whole,
)

DEFAULT_TIMEOUT = 1800
_DATA_SETS = (
    "digits, mnist, fashion-mnist, svhn, cifar10, cifar100, an image folder, a CSV of files and "
    "labels, or an .npz or .npy file"
)


class Command(Section):
    heading = "general"
    positional: ClassVar[str | None] = None  # The option that is given without a flag.
    also_common: ClassVar[tuple[str, ...]] = ()  # Those that this command's --help adds.

    config: Annotated[
        Location | None,
        Flag("flags and options from a file; a flag wins", "FILE.toml", common=True),
    ] = None
    traceback: Annotated[Switch, Flag("show where an error arose")] = False
    # A config file's tables: the options of each row or attack. They have no flag.
    options: dict[str, dict[str, Any]] = Field(default_factory=dict)

    # The flags that were given beside a config file, and the rows and attacks that it lists.
    _overriding: frozenset[str] = PrivateAttr(frozenset())
    _listed: tuple[str, ...] = PrivateAttr(())

    @property
    def overriding(self) -> frozenset[str]:
        return self._overriding

    @property
    def listed_in_config(self) -> tuple[str, ...]:
        return self._listed


class FileFormat(Section):
    """What a user's files leave open. A checkpoint records it, for its audit."""

    heading = "data"

    bit_depth: Annotated[
        Annotated[int, whole(1, 16)] | None,
        Flag("how many bits of 16-bit images are used, such as 12", "BITS"),
    ] = None
    alpha: Annotated[
        Literal["white", "drop"] | None,
        Flag("put a transparent image over white, or drop its fourth band"),
    ] = None
    label_column: Annotated[str | None, Flag("of a CSV, where that is not clear", "NAME")] = None


class Data(FileFormat):
    heading = "data"

    dataset: Annotated[NameOrPath, Flag(_DATA_SETS, "DATA", common=True)] = "digits"
    data_dir: Annotated[Location, Flag("torchvision's root", "FOLDER")] = Path("data")
    image_size: Annotated[
        Size | None,
        Flag("N or HxW, for a folder (default: its commonest size)", "SIZE", common=True),
    ] = None


class Validation(Section):
    heading = "training and validation images"

    validation_set: Annotated[
        Location | None, Flag("a folder or .npz (default: some of the training images)", "PATH")
    ] = None
    hold_out: Annotated[
        Count | None, Flag("validate on this many, set aside before any sampling", "N")
    ] = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.validation_set and self.hold_out:
            raise ValueError("Pass either --validation-set or --hold-out")
        return self


class Device(Section):
    heading = "hardware"

    device: Annotated[
        str | None,
        Flag(
            "cpu, cuda, cuda:N, mps, xpu and so on (default: cuda if there is one)",
            "NAME",
            common=True,
        ),
    ] = None
    deterministic: Annotated[Switch, Flag("only kernels that repeat exactly on a GPU")] = False


class Processes(Section):
    heading = "hardware"

    compile: Annotated[Switch, Flag("train under torch.compile")] = False
    workers: Annotated[
        Annotated[int, whole(0, 256)] | None,
        Flag("processes that decode a folder (default: up to 8)", "N"),
    ] = None
    timeout: Annotated[
        Count, Flag("seconds without progress that end a run under torchrun", "SECONDS")
    ] = DEFAULT_TIMEOUT


class GivenWeights(Section):
    heading = "a model that was trained elsewhere"

    mean: Annotated[
        PerChannel | None,
        Flag("of its normalisation: one, or one for each channel", "X", argparse={"nargs": "+"}),
    ] = None
    std: Annotated[
        PerChannel | None,
        Flag("likewise; both are for pixels in [0, 1]", "X", argparse={"nargs": "+"}),
    ] = None
    channel_order: Annotated[
        Literal["rgb", "bgr"] | None, Flag("that it takes; --mean and --std follow it")
    ] = None
    classes: Annotated[
        Classes | None,
        Flag("its outputs' classes in order: a,b,c or a file with one on each line", "NAMES"),
    ] = None
    weights_key: Annotated[
        str | None, Flag("which weights to use, where a file holds several sets", "KEY")
    ] = None

    @model_validator(mode="after")
    def _both_statistics(self) -> Self:
        if (self.mean is None) != (self.std is None):
            raise ValueError("--mean and --std go together")
        return self


class Rows(Section):
    heading = "rows"

    defenses: Annotated[
        Names,
        Flag(
            "slides, all, none, or names such as gccs+jacobian,trades=6 and module:function. The "
            "parts are cross-entropy, label-smoothing, balanced-softmax, gce, gccs, gccs-robust, "
            "mmc, jacobian, input-gradient, cross-lipschitz, trades and pgd-at",
            "NAMES",
            common=True,
        ),
    ] = ("slides",)
    checkpoint: Annotated[
        Locations,
        Flag(
            "a checkpoint, or weights for --model, as a row",
            "FILE",
            common=True,
            argparse={"action": "append"},
        ),
    ] = ()
    seeds: Annotated[
        Seeds, Flag("how many (default: 1), or a list such as 3,4", "N", common=True)
    ] = (0,)


class Attacks(Section):
    """The record holds what these come to: each attack's own settings."""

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
    toolkit: Annotated[Literal["art", "torchattacks"], Flag("whose stock attacks run")] = "art"
    steps: Annotated[Repeats, Flag("of PGD", "N")] = 20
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
        str | None, Flag("the row that gains are over (default: cross-entropy)", "ROW")
    ] = None
    tune_only: Annotated[
        Switch, Flag("print the selected hyperparameters, and leave the test images alone")
    ] = False
    retune: Annotated[
        Switch, Flag("tune an earlier release's rows in --out again, and keep the old results")
    ] = False
    reaudit: Annotated[
        Switch, Flag("attack the rows in --out again from their checkpoints, at any --effort")
    ] = False
    overwrite: Annotated[Switch, Flag("replace the table that is in --out", common=True)] = False


class TrainingCommand(Command, Processes, Device, Validation, Training, Data):
    """What `gccs table` and `gccs train` share."""


class Experiment(TableOutput, GivenWeights, Attacks, Settings, TrainingCommand, Rows):
    """Train GCCS and the baseline defenses, attack them, and print the robustness table."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.tuning == "never" and (self.tune_only or self.retune):
            raise ValueError("--tune-only and --retune need a stage; --tuning never runs none")
        if self.reaudit and (self.tune_only or self.retune or self.overwrite):
            raise ValueError("--reaudit does not go with --tune-only, --retune or --overwrite")
        if any(vars(GivenWeights.of(self)).values()) and not self.checkpoint:
            raise ValueError(
                "--mean, --std, --channel-order, --classes and --weights-key describe a "
                "--checkpoint"
            )
        return self


class TrainCommand(TrainingCommand):
    """Train one defense and write a checkpoint."""

    heading = "defense and output"

    defense: Annotated[str, Flag("such as gccs, gccs-robust or trades=6", "NAME", common=True)] = (
        "gccs"
    )
    seed: Annotated[Seed, Flag("of the weights and the images' order", "N", common=True)] = 0
    out: Annotated[Location, Flag("the checkpoint file (required)", "FILE", common=True)]
    overwrite: Annotated[Switch, Flag("replace --out if it exists", common=True)] = False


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
    heading = "as a gate"

    baseline: Annotated[
        Location | None,
        Flag("exit with 1 if significantly below the audit saved there", "FOLDER", common=True),
    ] = None
    min_clean: Annotated[
        Share | None,
        Flag("exit with 1 if clean accuracy is below this share", "SHARE", common=True),
    ] = None
    min_robust: Annotated[
        Share | None, Flag("exit with 1 if a worst case is below this share", "SHARE", common=True)
    ] = None
    fail_on_warning: Annotated[Switch, Flag("exit with 1 if there is a warning")] = False


class AuditCommand(Command, Device, Gate, AuditOutput, GivenWeights, Data):
    """Find a model's worst-case accuracy, and warn if its robustness looks fake."""

    heading = "audit"
    positional = "target"
    also_common = ("mean", "std", "classes")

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
    model: Annotated[
        str | None,
        Flag("the network of those weights: any name that `gccs table` takes", "NAME", common=True),
    ] = None
    mask_other_classes: Annotated[
        Switch, Flag("ignore the outputs for classes that the data lacks", common=True)
    ] = False
    dataset: Annotated[NameOrPath, Flag(f"{_DATA_SETS} (required)", "DATA", common=True)]
    eps: Annotated[
        Numbers | None,
        Flag(
            "one budget or several, such as 2/255,8/255 (default: find each image's smallest "
            "perturbation, and draw the curve)",
            "EPS",
            common=True,
        ),
    ] = None
    norm: Norm = "linf"
    target_class: Annotated[
        str | None, Flag("an image falls only when it is given this class", "NAME")
    ] = None
    effort: Effort = "standard"
    surrogate: Annotated[
        NameOrPath | None,
        Flag("a checkpoint or module:factory whose gradients are followed too", "MODEL"),
    ] = None
    attacks: Annotated[Literal["autoattack"] | None, Flag("also run reference AutoAttack")] = None
    attack_images: Annotated[Count, Flag("how many test images are attacked", "N", common=True)] = (
        1000
    )
    batch_size: Annotated[Count, Flag("the most images that the model sees at once", "N")] = 128
    seed: Annotated[Seed, Flag("of the attacks' random choices", "N")] = 0


class ReportCommand(Command):
    """Redraw a table's report from its results.json, without training."""

    heading = "report"
    positional = "results"

    results: Annotated[
        Location, Flag("a results.json, or the folder that holds it", "RESULTS", common=True)
    ]
    overwrite: Annotated[
        Switch, Flag("replace files of the report's names, whoever wrote them", common=True)
    ] = False
