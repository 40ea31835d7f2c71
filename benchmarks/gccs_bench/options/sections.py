"""The groups of options that the commands share.

Every field here is a flag, a TOML key and an argument of `table()`. It is also stored in
results.json, and is part of the key of the intermediate results in work/. Where a default depends
on the data or the device, `training/trainer.py` replaces the one given here.
"""

import math
from argparse import BooleanOptionalAction
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, Field, PrivateAttr, field_validator, model_validator

from .presets import PRESETS
from .values import (
    Classes,
    Count,
    Flag,
    Location,
    NameOrPath,
    Names,
    Number,
    Numbers,
    PerChannel,
    Repeats,
    Section,
    Size,
    Switch,
    whole,
)

# Each optimiser has the learning rate and weight decay that suit cross-entropy.
OPTIMIZERS = {"adamw": (2e-3, 0.05), "muon": (6e-3, 0.05), "sgd": (0.1, 5e-4)}
_USUAL_RATE, _USUAL_DECAY = OPTIMIZERS["adamw"]
STAGES = ("decay", "rate", "setting", "eps", "shared")

Normalization = Literal["data", "model", "none"]
Sample = Annotated[
    Literal["random", "first"],
    Flag("which test images are attacked; RobustBench takes the first"),
]
NormName = Annotated[str, Flag("the threat model's norm: linf, l2, l1 or l0", "NORM", common=True)]
Effort = Annotated[
    Literal["quick", "standard", "thorough"],
    Flag("how long the audit searches for adversarial examples", common=True),
]
AttackImages = Annotated[Count, Flag("how many test images are attacked", "N", common=True)]
TrainImages = Annotated[
    Annotated[int, whole(2)] | None, Flag("train on a random subset of this size", "N")
]


def _at_most_one(share: float) -> float:
    if share > 1:
        raise ValueError(f"it is a share, as in 0.4, so at most 1; got {share:g}")
    return share


Share = Annotated[Number, AfterValidator(_at_most_one)]


class Schedule(Section):
    """Holds the length of training, the optimiser, the augmentation and the precision."""

    heading = "training"

    epochs: Annotated[
        Repeats, Flag("epochs of training (default: chosen for the data)", "N", common=True)
    ] = 5
    batch_size: Annotated[
        int,
        whole(2),
        Flag(
            "images in a training step; it also caps the batches of scoring and attacks "
            "(default: chosen for the data)",
            "N",
        ),
    ] = 128
    optimizer: Annotated[
        Literal["adamw", "muon", "sgd"],
        Flag("default: muon from scratch on 8,000 images or more, and otherwise adamw"),
    ] = "adamw"
    nesterov: Annotated[
        Switch,
        Flag(
            "Nesterov's momentum in sgd and muon (default: on)",
            argparse={"action": BooleanOptionalAction},
        ),
    ] = True
    learning_rate: Annotated[
        Number,
        Flag("the peak learning rate (default: chosen for the network and the optimiser)", "RATE"),
    ] = _USUAL_RATE
    rate_schedule: Annotated[
        Literal["cosine", "steps"],
        Flag("steps divides the learning rate by ten after a half and three quarters of the run"),
    ] = "cosine"
    weight_decay: Annotated[Number, Flag("default: 0.05, or 0.0005 for sgd", "DECAY")] = (
        _USUAL_DECAY
    )
    augmentation: Annotated[
        Literal["none", "crop", "crop-flip", "reflect-flip", "warp", "warp-flip"],
        Flag(
            "crop shifts, reflect does so with a reflected border, warp also zooms, turns and "
            "varies colours, and flip mirrors (default: chosen for the data)",
            common=True,
        ),
    ] = "none"
    precision: Annotated[
        Literal["fp32", "bf16"], Flag("the precision of training (default: the faster one)")
    ] = "fp32"

    def steps_per_epoch(self, images: int) -> int:
        # Batches are of nearly equal size: a last one of one image would crash batch norm.
        return max(1, min(math.ceil(images / self.batch_size), images // 2))

    def __str__(self) -> str:
        epochs = "1 epoch" if self.epochs == 1 else f"{self.epochs:,} epochs"
        return (
            f"{epochs} at batch {self.batch_size}, {self.optimizer} at a learning rate of "
            f"{self.learning_rate:g} and a weight decay of {self.weight_decay:g}, "
            f"augmentation {self.augmentation}, {self.precision}"
        )


class Regime(Section):
    """Holds the options that subsample the training set, unbalance it or add label noise."""

    heading = "training and validation images"

    train_images: TrainImages = None
    imbalance: Annotated[
        Number, Flag("make the classes long-tailed: 50 for a ratio of 50:1", "RATIO")
    ] = 1.0
    wrong_labels: Annotated[
        Number, Flag("label noise: the fraction of training labels to make wrong", "SHARE")
    ] = 0.0
    resample: Annotated[
        Switch, Flag("redraw the training subset, the imbalance and the label noise for each seed")
    ] = False

    @model_validator(mode="after")
    def _can_be_drawn(self) -> Self:
        if self.imbalance < 1:
            raise ValueError(
                f"--imbalance is the commonest class's size over the rarest one's, so at least 1; "
                f"got {self.imbalance:g}"
            )
        if self.wrong_labels >= 1:
            raise ValueError(f"--wrong-labels is a share below 1; got {self.wrong_labels:g}")
        if self.resample and not (self.train_images or self.imbalance > 1 or self.wrong_labels):
            raise ValueError("--resample needs --train-images, --imbalance or --wrong-labels")
        return self


class Training(Regime, Schedule):
    """Holds the training options that all defenses of a table share."""

    heading = "training"

    preset: Annotated[
        str | None,
        Flag(
            "a published recipe; flags override it",
            argparse={"choices": list(PRESETS)},
        ),
    ] = None
    model: Annotated[
        str, Flag("a built-in, timm or torchvision name, or module:factory", "NAME", common=True)
    ] = "small"
    pretrained: Annotated[
        Switch, Flag("start from a timm model's published weights", common=True)
    ] = False
    normalization: Annotated[
        Normalization,
        Flag(
            "by the data's statistics, by the model's own, or none for pixels in [0, 1] (default: "
            "model with --pretrained, none for an untrained module:factory, else data)"
        ),
    ] = "data"
    head: Annotated[str | None, Flag("the model's last layer, where that is not clear", "NAME")] = (
        None
    )
    eps: Annotated[
        Numbers,
        Flag(
            "the attacker's budget (default in linf: 0.1 for digits and mnist, else 8/255). "
            "A table takes a list, and trains for the first",
            "EPS",
            common=True,
        ),
    ] = (8 / 255,)
    norm: NormName = "linf"
    fine_tune_epochs: Annotated[
        Repeats,
        Flag("epochs of a :fine-tuned defense (default: two fifths of --epochs, rounded up)", "N"),
    ] = 2
    train_attack_steps: Annotated[
        Repeats, Flag("steps of the attack inside pgd-at and trades", "N")
    ] = 7
    train_attack_mode: Annotated[
        Literal["eval", "train"],
        Flag("the network's mode while pgd-at or n-fgsm attacks it in training"),
    ] = "eval"
    gccs_cross_entropy: Annotated[
        Number, Flag("the weight of a cross-entropy term added to the GCCS loss", "WEIGHT")
    ] = 0.0
    gccs_target: Annotated[
        Literal["round", "narrow"],
        Flag(
            "the shape of GCCS's target Gaussians; round is the published one (default: narrow "
            "for many classes)"
        ),
    ] = "round"
    solved_head: Annotated[
        Switch,
        Flag(
            "start from the head that ridge regression gives (default: for a pretrained network)",
            argparse={"action": BooleanOptionalAction},
        ),
    ] = False
    best_epoch: Annotated[
        Switch,
        Flag(
            "keep the epoch that is most accurate on the validation images",
            argparse={"action": BooleanOptionalAction},
        ),
    ] = False
    best_robust_epoch: Annotated[
        Switch, Flag("keep the epoch with the best robust accuracy on the validation images")
    ] = False
    weight_averaging: Annotated[
        Share,
        Flag("end with a moving average of the weights over this fraction of the run", "SHARE"),
    ] = 0.0
    balanced: Annotated[Switch, Flag("select hyperparameters and epochs by balanced accuracy")] = (
        False
    )

    @property
    def training_eps(self) -> float:
        return self.eps[0]


class TuningPlan(Section):
    """Holds the options of the hyperparameter search."""

    heading = "tuning"

    tuning: Annotated[
        Literal["stored", "always", "never"],
        Flag(
            "stored tunes unless the trials ship with the package, always tunes regardless, "
            "and never keeps the default hyperparameters",
            common=True,
        ),
    ] = "stored"
    tune: Annotated[Names, Flag(f"the stages, in order, out of {', '.join(STAGES)}", "STAGES")] = (
        "decay",
        "rate",
        "setting",
        "shared",
    )
    tune_for_clean: Annotated[
        Switch, Flag("select hyperparameters by clean accuracy, with no attacks")
    ] = False
    # The large factors lie closer together, since there one step adds the most robustness and the
    # next makes training collapse.
    decay_factors: Annotated[
        Numbers, Flag("the factors on --weight-decay that every defense tries", "LIST")
    ] = (1.0, 4.0, 16.0, 64.0, 128.0, 256.0)
    trial_length: Annotated[
        Share,
        Flag(
            "a trial's length as a fraction of the full run; less is quicker and rougher", "SHARE"
        ),
    ] = 1.0
    trial_repeats: Annotated[
        int,
        whole(1, 10),
        Flag(
            "average each trial over this many validation splits and seeds "
            "(default: 1, or up to 4 with under 2,000 training images)",
            "N",
        ),
    ] = 1
    validation_images: Annotated[Count, Flag("the most images that a trial is scored on", "N")] = (
        500
    )

    @field_validator("tune")
    @classmethod
    def _are_stages(cls, stages: tuple[str, ...]) -> tuple[str, ...]:
        if not stages or set(stages) - set(STAGES):
            raise ValueError(f"it needs one or more stages out of {', '.join(STAGES)}")
        return stages

    @field_validator("decay_factors")
    @classmethod
    def _rising(cls, factors: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(sorted(factors))

    @field_validator("trial_length")
    @classmethod
    def _above_zero(cls, share: float) -> float:
        if not share:
            raise ValueError("it is a share above 0 and at most 1")
        return share


class Measuring(Section):
    """Holds the options that say how many test images are attacked, and how hard."""

    heading = "attacks"

    effort: Effort = "standard"
    test_images: Annotated[
        Count | None, Flag("how many test images give the clean accuracy (default: all)", "N")
    ] = None
    attack_images: AttackImages = 1000
    sample: Sample = "random"
    jsma_images: Annotated[Count, Flag("how many of the attacked images JSMA gets", "N")] = 100
    curve_images: Annotated[
        int, whole(), Flag("how many images the curves over eps use; 0 for no curves", "N")
    ] = 200
    curve_eps: Annotated[
        Numbers | None, Flag("the budgets of the curves (default: up to twice --eps)", "LIST")
    ] = None


class Settings(Measuring, TuningPlan, Training):
    """Holds the options that must agree for runs to share a table, besides data and attacks."""


DEFAULT_TIMEOUT = 1800
DATA_SETS = (
    "digits, mnist, fashion-mnist, svhn, cifar10, cifar100, an image folder, a CSV of files and "
    "labels, an .npz or .npy file, or module:function for your own torch data sets"
)


class Command(Section):
    """Holds the options that every command has, and remembers which of them were given."""

    heading = "general"
    positional: ClassVar[str | None] = None  # The option that is given without a flag.
    also_common: ClassVar[tuple[str, ...]] = ()  # Further options that this command's --help shows.

    config: Annotated[
        Location | None,
        Flag("flags and options from a file; a flag wins", "FILE.toml", common=True),
    ] = None
    traceback: Annotated[Switch, Flag("show where an error arose")] = False
    # A config file's tables: the options of each defense or attack. They have no flag.
    options: dict[str, dict[str, Any]] = Field(default_factory=dict)

    # The flags that were given beside a config file, and the defenses and attacks that it lists.
    _overriding: frozenset[str] = PrivateAttr(frozenset())
    _listed: tuple[str, ...] = PrivateAttr(())

    def with_defaults(self, **defaults: Any) -> Self:
        """Return a copy with these values for the options that were not given."""
        given = self.model_fields_set
        return self.but(**{name: value for name, value in defaults.items() if name not in given})

    @property
    def batch_limit(self) -> int | None:
        """Return the --batch-size if one was given. It also caps scoring and attacks."""
        return vars(self)["batch_size"] if "batch_size" in self.model_fields_set else None

    @property
    def overriding(self) -> frozenset[str]:
        return self._overriding

    @property
    def listed_in_config(self) -> tuple[str, ...]:
        return self._listed


class FileFormat(Section):
    """Holds how a user's image files are to be read. A checkpoint records it for later audits."""

    heading = "data"

    bit_depth: Annotated[
        Annotated[int, whole(1, 16)] | None,
        Flag("how many bits of 16-bit images are used, such as 12", "BITS"),
    ] = None
    alpha: Annotated[
        Literal["white", "drop"] | None,
        Flag("put a transparent image over white, or drop its fourth band"),
    ] = None
    resize: Annotated[
        Literal["crop", "squash", "none"] | None,
        Flag("scale and cut the centre, scale the whole image, or take the file's pixels"),
    ] = None
    label_column: Annotated[
        str | None, Flag("the CSV's column of labels, where that is not clear", "NAME")
    ] = None


class Data(FileFormat):
    heading = "data"

    dataset: Annotated[NameOrPath, Flag(DATA_SETS, "DATA", common=True)] = "digits"
    data_dir: Annotated[
        Location, Flag("the folder that holds torchvision's data sets", "FOLDER")
    ] = Path("data")
    image_size: Annotated[
        Size | None,
        Flag("N or HxW, for a folder (default: its commonest size)", "SIZE", common=True),
    ] = None
    classes: Annotated[
        Classes | None,
        Flag(
            "the classes in the order of the outputs: a,b,c or a file with one on each line",
            "NAMES",
        ),
    ] = None


class Validation(Section):
    heading = "training and validation images"

    validation_set: Annotated[
        Location | None,
        Flag(
            "a folder or .npz of validation images (default: some of the training images)", "PATH"
        ),
    ] = None
    hold_out: Annotated[
        Count | None,
        Flag("validate on this many training images, set aside before any sampling", "N"),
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
    deterministic: Annotated[Switch, Flag("use only deterministic kernels on a GPU")] = False
    timeout: Annotated[
        Count, Flag("seconds without progress that end a run under torchrun", "SECONDS")
    ] = DEFAULT_TIMEOUT


class Processes(Section):
    heading = "hardware"

    compile: Annotated[Switch, Flag("train under torch.compile")] = False
    workers: Annotated[
        Annotated[int, whole(0, 256)] | None,
        Flag("processes that read the images which are not kept in memory (default: up to 8)", "N"),
    ] = None


class GivenWeights(Section):
    """Holds the options that say how to load and feed a model that was trained elsewhere."""

    heading = "a model that was trained elsewhere"

    mean: Annotated[
        PerChannel | None,
        Flag(
            "the mean of its normalisation: one number, or one for each channel",
            "X",
            argparse={"nargs": "+"},
        ),
    ] = None
    std: Annotated[
        PerChannel | None,
        Flag(
            "the standard deviation that goes with --mean; both are for pixels in [0, 1]",
            "X",
            argparse={"nargs": "+"},
        ),
    ] = None
    channel_order: Annotated[
        Literal["rgb", "bgr"] | None,
        Flag("the channel order that the model takes, which --mean and --std follow"),
    ] = None
    mask_other_classes: Annotated[
        Switch, Flag("ignore the outputs for classes that the data lacks")
    ] = False
    weights_key: Annotated[
        str | None, Flag("which weights to use, where a file holds several sets", "KEY")
    ] = None

    @model_validator(mode="after")
    def _both_statistics(self) -> Self:
        if (self.mean is None) != (self.std is None):
            raise ValueError("--mean and --std go together")
        return self
