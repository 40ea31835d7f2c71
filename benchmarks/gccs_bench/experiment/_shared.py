"""The sections that several commands have."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from ._section import Flag, Section
from ._values import Classes, Count, Location, NameOrPath, PerChannel, Size, Switch, whole

DEFAULT_TIMEOUT = 1800
DATA_SETS = (
    "digits, mnist, fashion-mnist, svhn, cifar10, cifar100, an image folder, a CSV of files and "
    "labels, an .npz or .npy file, or module:function for your own torch data sets"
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

    def with_defaults(self, **defaults: Any) -> Self:
        """Return a copy with these values for the options that were not given."""
        given = self.model_fields_set
        return self.but(**{name: value for name, value in defaults.items() if name not in given})

    @property
    def batch_limit(self) -> int | None:
        """The --batch-size that was given, which also caps the batches of scoring and attacks."""
        return vars(self)["batch_size"] if "batch_size" in self.model_fields_set else None

    @property
    def overriding(self) -> frozenset[str]:
        return self._overriding

    @property
    def listed_in_config(self) -> tuple[str, ...]:
        return self._listed


class FileFormat(Section):
    """Holds what a user's image files leave open. A checkpoint records it for later audits."""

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
    label_column: Annotated[str | None, Flag("of a CSV, where that is not clear", "NAME")] = None


class Data(FileFormat):
    heading = "data"

    dataset: Annotated[NameOrPath, Flag(DATA_SETS, "DATA", common=True)] = "digits"
    data_dir: Annotated[Location, Flag("torchvision's root", "FOLDER")] = Path("data")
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
        Flag("processes that read the images which are not kept in memory (default: up to 8)", "N"),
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
