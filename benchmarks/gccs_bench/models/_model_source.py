"""Describe a user's network, and all that its files say about it."""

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
    """Names the form in which a model came."""

    CHECKPOINT = auto()  # This project wrote it.
    WEIGHTS = auto()
    TIMM = auto()
    HUGGING_FACE = auto()
    ADAPTER = auto()
    FUNCTION = auto()


@dataclass(frozen=True)
class ModelSource:
    """Holds a user's network, and all that its files say about it.

    Attributes:
        name: How reports name the model. It has no absolute path.
        network: The network, with its weights.
        weights_sha256: The digest of its file, or else of its state dict.
        class_names: Lists of names for its outputs. A list of another length is ignored.
        own: The preprocessing that its library provides for it.
        is_published: Whether its weights are known to have been trained with `own`.
        stored: The normalisation that its file says it was trained with.
        was_told_normalisation: Whether `stored` is what the user told `wrap` or timm's train.py.
        origin: What one of this project's checkpoints says about its training.
        built_as: For a file of plain weights, the name and shape that rebuild its network.
        notes: What the user should know about how it was opened.
        kind: The form in which it came.
        location: Its file, its folder, its name on a hub or its function.
        unmerged: For an adapter, a function that builds PEFT's model.
        base: For an adapter, the location of its base model.
        hardened: The record that `gccs harden` wrote for it.
    """

    name: str
    network: nn.Module
    weights_sha256: str | None
    class_names: list[ClassNames]
    own: Preprocessing | None = None
    is_published: bool = False
    stored: Preprocessing | None = None
    was_told_normalisation: bool = False
    origin: Origin | None = None
    built_as: tuple[str, Shape] | None = None
    notes: list[str] = field(default_factory=list)
    kind: Kind = Kind.FUNCTION
    location: str = ""
    unmerged: Callable[[], nn.Module] | None = None
    base: str | None = None
    hardened: Hardened | None = None

    @property
    def has_stated_normalisation(self) -> bool:
        """Return whether the user stated its normalisation, or our own training fixed it."""
        return bool(
            self.was_told_normalisation or self.hardened or (self.origin and self.origin.shape)
        )

    @property
    def takes_network(self) -> bool:
        """Return whether --model has any effect on it."""
        if self.origin:
            return self.origin.needs_backbone
        if self.kind == Kind.FUNCTION:
            return self.hardened is not None
        return self.kind in (Kind.WEIGHTS, Kind.ADAPTER)

    def names_of(self, outputs: int) -> ClassNames | None:
        """Return the first of its lists of class names that has one for each output."""
        return next((names for names in self.class_names if len(names) == outputs), None)

    def function(self, stated: str | None) -> str | None:
        """Return the --model that a copy of it needs: a user's function, or an adapter's base."""
        name = self.location if self.kind == Kind.FUNCTION else stated
        return self.base or (name if name and ":" in name else None)

    @property
    def trained_on(self) -> ImageRecord | None:
        """Return the training images that its files record."""
        if self.origin and self.origin.trained_on is not None:  # Hardening adds its own to these.
            return self.origin.trained_on
        return self.hardened.training_images() if self.hardened else None

    @property
    def seen(self) -> ImageRecord | None:
        """Return its training images, and the validation images on which hardening chose it."""
        record = self.trained_on
        return record | self.hardened.validation_images() if record and self.hardened else record
