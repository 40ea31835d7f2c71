"""`--config FILE.toml`: keys that stand for flags, and tables of options for rows and attacks."""

import argparse
import json
import re
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from ._numbers import MAX_REPEATS, names, number

Options = dict[str, Any]

_FRACTION = re.compile(r"[\d.]+ */ *[\d.]+")
_NAMING_FLAGS = ("attacks", "defenses", "defense")


@dataclass(frozen=True)
class Config:
    path: Path | None = None
    flags: Options = field(default_factory=dict)
    tables: dict[str, Options] = field(default_factory=dict)
    overridden: frozenset[str] = frozenset()  # The flags on the command line, without dashes.

    @classmethod
    def named_in(cls, arguments: Sequence[str]) -> "Config":
        finder = argparse.ArgumentParser("gccs", add_help=False, allow_abbrev=False)
        finder.add_argument("--config", type=Path)
        path = finder.parse_known_args(arguments)[0].config
        typed = (text[2:].partition("=")[0] for text in arguments if text.startswith("--"))
        overridden = frozenset(flag.removeprefix("no-") for flag in typed)
        if path is None:
            return cls(overridden=overridden)
        try:
            plain = tomllib.loads(path.read_text(encoding="utf-8-sig"))
            json.dumps(plain, allow_nan=False)  # It goes into results.json.
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"{path} must be UTF-8 TOML without dates or NaN: {error}") from error
        tables = {key: _options(plain.pop(key)) for key in list(plain) if type(plain[key]) is dict}
        return cls(path, plain, tables, overridden)

    def arguments(self, parser: argparse.ArgumentParser) -> list[str]:
        """The keys as flags, apart from those that the command line has."""
        actions = {
            action.option_strings[0].removeprefix("--"): action
            for action in parser._actions
            if action.option_strings and action.dest not in ("help", "config")
        }
        for key in self.tables.keys() & actions.keys():
            raise ValueError(
                f"In {self.path}, {key} is a flag, not a table. Options go in a table that has "
                'the name of the row or attack, such as [pgd] or ["torchattacks/APGD"].'
            )
        arguments = []
        for key, value in self.flags.items():
            self._check_known("key", key, actions)
            if key not in self.overridden:
                arguments += self._as_flag(key, value, actions[key])
        return arguments

    def listed(self) -> list[str]:
        """The rows and attacks that the file names."""
        return [name for key in _NAMING_FLAGS for name in names(_joined(self.flags.get(key, [])))]

    def check_tables(self, used: Collection[str]) -> None:
        """A table for something that a flag took out of the experiment is no mistake."""
        for name in self.tables:
            self._check_known("row or attack", name, [*used, *self.listed()])

    def _check_known(self, kind: str, name: str, known: Collection[str]) -> None:
        if name not in known:
            nearest = get_close_matches(name, known, n=1, cutoff=0)
            advice = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise ValueError(f"{self.path} has the unknown {kind} {name!r}.{advice}")

    def _as_flag(self, key: str, value: Any, action: argparse.Action) -> list[str]:
        if isinstance(value, bool) != (action.nargs == 0):
            expected = "true or false" if action.nargs == 0 else "a value, not true or false"
            raise ValueError(f"In {self.path}, {key} takes {expected}; got {value!r}.")
        if isinstance(value, bool):
            return list(action.option_strings[:1] if value else action.option_strings[1:])
        if not isinstance(value, list):
            return [f"--{key}={value}"]
        if action.nargs == "+":
            return [f"--{key}", *map(str, value)]
        if isinstance(action, argparse._AppendAction):
            return [f"--{key}={item}" for item in value]
        return [f"--{key}={_joined(value)}"]


def _joined(value: Any) -> str:
    """The last comma tells a list of one seed from a count."""
    return "".join(f"{item}," for item in value) if isinstance(value, list) else str(value)


def _options(table: Options) -> Options:
    """Keys as Python spells them, and "2/255" as a number."""
    if isinstance(steps := table.get("steps"), int) and steps > MAX_REPEATS:
        raise ValueError(f"steps = {steps} is past the limit of {MAX_REPEATS:,}.")
    return {key.replace("-", "_"): _value(value) for key, value in table.items()}


def _value(value: Any) -> Any:
    try:
        return number(value) if isinstance(value, str) and _FRACTION.fullmatch(value) else value
    except argparse.ArgumentTypeError as error:
        raise ValueError(error) from error
