"""What a section of the schema is made of."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict


@dataclass(frozen=True)
class Flag:
    """Describes how an option appears on the command line."""

    help: str
    metavar: str | None = None
    common: bool = False  # Whether --help shows it, and not only --help-all.
    argparse: dict[str, Any] = field(default_factory=dict, hash=False)


class Section(BaseModel):
    """Holds options that belong together. The help lists them under `heading`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    heading: ClassVar[str]

    @classmethod
    def of(cls, options: "Section") -> Self:
        """Return this section of a larger set of options."""
        return cls.model_construct(**{name: getattr(options, name) for name in cls.model_fields})

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)
