"""The types of options, and the sections that hold them.

docs/data.md states the limits.
"""

import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict

MAX_COUNT = 10**9
MAX_REPEATS = 100_000  # This bounds the epochs, and an attack's steps.
MAX_LISTED = 1000
_MAX_SEED = 2**63 - 1
_LARGEST_SIDE = 2048  # A checkpoint holds no larger colour image.


def number(value: Any) -> float:
    """Read a number of zero or more, written as a decimal or as a fraction."""
    above, slash, below = _text(value).partition("/")
    try:
        parsed = float(above) / (float(below) if slash else 1)
    except (ValueError, ZeroDivisionError):
        parsed = -1
    if not 0 <= parsed < math.inf:
        raise ValueError(f"{_text(value)[:40]!r} is not a number such as 0.03 or 8/255")
    return parsed


def whole(least: int = 0, most: int = MAX_COUNT) -> BeforeValidator:
    """Return a validator for a whole number within these bounds."""
    return BeforeValidator(partial(_whole, least=least, most=most))


def _whole(value: Any, least: int = 0, most: int = MAX_COUNT) -> int:
    text = _text(value).strip()
    if not re.fullmatch(r"\d{1,100}", text):
        raise ValueError(f"{text[:40]!r} is not a whole number")
    if int(text) < least:
        raise ValueError(f"it must be at least {least}")
    if int(text) > most:
        raise ValueError(f"{text} is past the limit of {most:,}")
    return int(text)


def _text(value: Any) -> str:
    if isinstance(value, bool):
        raise ValueError("it takes a value, not true or false")
    return str(value)


def _location(value: Any) -> str:
    text = _text(value)
    if re.search(r"[\b\t\n\f\r]", text):
        raise ValueError(
            f"{text!r} has a control character. Write a Windows path in single quotes in TOML, "
            "or with forward slashes"
        )
    return text


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"it takes true or false; got {value!r}")
    return value


def _each(value: Any) -> list[Any]:
    is_one = isinstance(value, str | os.PathLike) or not isinstance(value, Iterable)
    return [value] if is_one else list(value)


def _items(value: Any) -> list[str]:
    """Return the items of a list, or of one text with commas."""
    items = [
        part.strip() for item in _each(value) for part in _text(item).split(",") if part.strip()
    ]
    if len(items) > MAX_LISTED:
        raise ValueError(f"the list is past the limit of {MAX_LISTED:,} values")
    return items


def names(value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_items(value)))


def _numbers(value: Any) -> tuple[float, ...]:
    return tuple(dict.fromkeys(map(number, _items(value) or [value])))


def _seeds(value: Any) -> tuple[int, ...]:
    is_count = isinstance(value, Integral) or (isinstance(value, str) and "," not in value)
    if not is_count:
        return tuple(dict.fromkeys(_whole(seed, 0, _MAX_SEED) for seed in _items(value) or [value]))
    if _whole(value, most=MAX_LISTED) == 0:
        raise ValueError("a lone number counts the seeds; for seed 0 write 1 or 0,")
    return tuple(range(int(value)))


def _size(value: Any) -> tuple[int, int]:
    sides = [side for item in _each(value) for side in _text(item).lower().split("x")]
    if len(sides) not in (1, 2):
        raise ValueError(f"{value!r} is not a size such as 32 or 32x64")
    size = _whole(sides[0], 1), _whole(sides[-1], 1)
    if max(size) > _LARGEST_SIDE:
        raise ValueError(f"a side can be at most {_LARGEST_SIDE}")
    return size


def _classes(value: Any) -> Path | tuple[str, ...]:
    if isinstance(value, str | os.PathLike) and "," not in str(value):
        return Path(_location(value))
    listed = value.split(",") if isinstance(value, str) else map(_text, _each(value))
    return tuple(name.strip() for name in listed if name.strip())


Switch = Annotated[bool, BeforeValidator(_switch)]
Number = Annotated[float, BeforeValidator(number)]
Count = Annotated[int, whole(1)]
Repeats = Annotated[int, whole(1, MAX_REPEATS)]
Seed = Annotated[int, whole(0, _MAX_SEED)]
Seeds = Annotated[tuple[int, ...], BeforeValidator(_seeds)]
Names = Annotated[tuple[str, ...], BeforeValidator(names)]
Numbers = Annotated[tuple[float, ...], BeforeValidator(_numbers)]
PerChannel = Annotated[tuple[Number, ...], BeforeValidator(_items)]
Size = Annotated[tuple[int, int], BeforeValidator(_size)]
NameOrPath = Annotated[str, BeforeValidator(_location)]
NamesOrPaths = Annotated[tuple[NameOrPath, ...], BeforeValidator(_each)]
Location = Annotated[Path, BeforeValidator(_location)]
Classes = Annotated[Path | tuple[str, ...], BeforeValidator(_classes)]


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
        """Return a copy with these options changed, without validating them."""
        return self.model_copy(update=changes)
