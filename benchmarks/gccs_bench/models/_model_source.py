"""A user's network, and all that its files say about it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from torch import nn

from gccs_plugin.preprocessing.steps import Preprocessing

from ..data import ImageRecord, Shape
from ._checkpoints import Origin
from ._hardened import Hardened
from ._published import ClassNames


class Kind(Enum):
    """The form in which a model came."""

    CHECKPOINT = auto()  # One of this project's.
    WEIGHTS = auto()
    TIMM = auto()
    HUGGING_FACE = auto()
    ADAPTER = auto()
    FUNCTION = auto()


@dataclass(frozen=True)
class ModelSource:
    name: str  # With no absolute path.
    network: nn.Module
    weights_sha256: str | None  # Of its file, or else of its state dict.
    class_names: list[ClassNames]  # Those with as many names as it has outputs count.
    own: Preprocessing | None = None  # That of its library's pipeline.
    is_published: bool = False  # Then its weights were trained with that pipeline.
    stored: Preprocessing | None = None  # What its file says that it was trained with.
    origin: Origin | None = None  # For this project's own checkpoints.
    built_as: tuple[str, Shape] | None = None  # For a file of plain weights.
    notes: list[str] = field(default_factory=list)
    kind: Kind = Kind.FUNCTION
    location: str = ""  # Its file, its folder or its name on a hub.
    unmerged: Callable[[], nn.Module] | None = None  # For an adapter, it builds PEFT's model.
    hardened: Hardened | None = None

    def function(self, stated: str | None) -> str | None:
        """The user's `module:function` that it needs, if any. `stated` is their --model."""
        name = self.location if self.kind == Kind.FUNCTION else stated
        return name if name and ":" in name else None

    @property
    def trained_on(self) -> ImageRecord | None:
        """The training images that its files record."""
        if self.origin and self.origin.trained_on is not None:  # Hardening adds its own to these.
            return self.origin.trained_on
        return self.hardened.training_images() if self.hardened else None

    @property
    def seen(self) -> ImageRecord | None:
        """With the validation images on which hardening chose it."""
        record = self.trained_on
        return record | self.hardened.validation_images() if record and self.hardened else record
