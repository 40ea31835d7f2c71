"""What a row has of its own besides its loss: a network, or a transform in front of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..experiment import Normalization, source_digest

NETWORK_OPTIONS: dict[str, Any] = {
    "model": str,
    "head": str,
    "normalization": Normalization,
    "transform": str,
}


@dataclass(frozen=True)
class RowNetwork:
    """The names of a row's own network and transform. Without a `model`, it has the table's."""

    model: str | None = None
    head: str | None = None
    normalization: str | None = None
    transform: str | None = None
    start_weights: str | None = None  # A digest, if its model comes with trained weights.

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "RowNetwork":
        return cls(**{key: options[key] for key in NETWORK_OPTIONS if key in options})

    @property
    def user_code(self) -> list[str]:
        """The `module:name` references that building it would import."""
        names = [self.model] if ":" in str(self.model) else []
        return [name for name in (*names, self.transform) if name is not None]

    @property
    def digests(self) -> list[str | None]:
        return [*map(source_digest, self.user_code), self.start_weights]
