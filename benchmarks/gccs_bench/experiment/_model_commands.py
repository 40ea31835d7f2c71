"""The options of the commands that take a user's trained model."""

from typing import Annotated, Literal

from ._section import Flag, Section
from ._settings import Effort, NormName, Sample, Schedule, Share
from ._shared import (
    DATA_SETS,
    DEFAULT_TIMEOUT,
    Command,
    Data,
    Device,
    GivenWeights,
    Processes,
    Validation,
)
from ._values import (
    Count,
    Location,
    NameOrPath,
    NamesOrPaths,
    Number,
    Numbers,
    Repeats,
    Seed,
    Switch,
    whole,
)


class ModelAndData(GivenWeights, Data):
    heading = GivenWeights.heading

    model: Annotated[
        str | None,
        Flag("the network of those weights: any name that `gccs table` takes", "NAME", common=True),
    ] = None
    dataset: Annotated[NameOrPath, Flag(f"{DATA_SETS} (required)", "DATA", common=True)]
    trained_on: Annotated[
        NameOrPath | None,
        Flag("its training images, which are left out of the test images", "FOLDER", common=True),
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
        Flag("a checkpoint or module:factory whose gradients are followed too", "MODEL"),
    ] = None
    attacks: Annotated[Literal["autoattack"] | None, Flag("also run reference AutoAttack")] = None
    attack_images: Annotated[Count, Flag("how many test images are attacked", "N", common=True)] = (
        1000
    )
    sample: Sample = "random"
    batch_size: Annotated[
        Count | None, Flag("the most images in one call (default: chosen for the device)", "N")
    ] = None
    seed: Annotated[Seed, Flag("the seed of the attacks' random choices", "N")] = 0
    timeout: Annotated[
        Count, Flag("seconds without progress that end a run under torchrun", "SECONDS")
    ] = DEFAULT_TIMEOUT


class HardenOptions(ModelAndData, Command, Processes, Device, Validation, Schedule):
    """The options of hardening, which the command and `gccs_bench.harden` share."""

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
    train_images: Annotated[
        Annotated[int, whole(2)] | None, Flag("use a sample of this size", "N")
    ] = None
    train_attack_steps: Annotated[
        Repeats | None, Flag("of the adversary (default: the recipe's)", "N")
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
