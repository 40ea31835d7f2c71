"""Turning flags, Python arguments and a config file into a command's checked options."""

import argparse
import inspect
import json
import re
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from .sections import Command
from .values import MAX_REPEATS, Flag, Section, names, number

C = TypeVar("C", bound=Command)

_FRACTION = re.compile(r"[\d.]+ */ *[\d.]+")
_NAMING_OPTIONS = ("attacks", "defenses", "defense")


def flag_name(option: str) -> str:
    return option.replace("_", "-")


def value_text(value: object) -> str:
    """Write an option's value as it would be typed after its flag."""
    parts = value if isinstance(value, tuple) else (value,)
    return ",".join(f"{part:g}" if isinstance(part, float) else str(part) for part in parts)


def read_text(path: Path) -> str:
    """Read a file as UTF-8, or in the encoding that its byte order mark states."""
    return path.read_text(json.detect_encoding(path.read_bytes()))


def read_options(schema: type[C], arguments: Mapping[str, Any]) -> C:
    """Build a command's options from its arguments and from the file in `config`.

    Arguments take precedence over the file. An argument of None counts as left out.
    """
    given = {name: value for name, value in arguments.items() if value is not None}
    for name in given:
        check_known("There is no option", name, schema.model_fields)
    path = given.get("config")
    from_file, tables = _read_config(Path(path), schema) if path else ({}, {})
    for name, own in given.get("options", {}).items():
        tables[name] = tables.get(name, {}) | _own_options(own)
    try:
        options = schema.model_validate(from_file | given | {"options": tables})
    except ValidationError as error:
        raise ValueError(_explained(error, from_file.keys() - given.keys(), path)) from None
    if path:
        options._overriding = frozenset(given)
        options._listed = tuple(
            name for key in _NAMING_OPTIONS for name in names(from_file.get(key, ()))
        )
    return options


def show_options(function: Callable[..., object], options: Iterable[str]) -> None:
    """Let help() and editors list these options in place of the function's `**arguments`."""
    signature = inspect.signature(function)
    *named, _ = signature.parameters.values()
    for name in options:
        named.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None))
    function.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]


def check_own_options(options: Command, used: Collection[str]) -> None:
    """Refuse a config's table of options if it names no defense or attack of the command.

    It is no mistake if the config names that defense or attack, and a flag has taken it out.
    """
    complaint = f"{options.config or 'options'} has the unknown defense or attack"
    for name in options.options:
        check_known(complaint, name, [*used, *options.listed_in_config])


def _read_config(path: Path, schema: type[Command]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a config file's keys that stand for flags, and its tables."""
    try:
        plain = tomllib.loads(read_text(path))
        json.dumps(plain, allow_nan=False)  # It goes into results.json.
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(
            f"{path} must be TOML in UTF-8 or UTF-16, without dates or NaN, and with Windows "
            f"paths in single quotes: {error}"
        ) from error
    keys = {flag_name(name): name for name in schema.model_fields.keys() - {"config", "options"}}
    flags, tables = {}, {}
    for key, value in plain.items():
        if not isinstance(value, dict):
            check_known(f"{path} has the unknown key", key, keys)
            flags[keys[key]] = value
        elif key in keys:
            raise ValueError(
                f"In {path}, {key} is a flag, not a table. Options go in a table that has the "
                'name of the defense or attack, such as [pgd] or ["torchattacks/APGD"].'
            )
        else:
            tables[key] = _own_options(value)
    return flags, tables


def _own_options(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options with keys as Python spells them, and with "2/255" as a number."""
    if isinstance(steps := table.get("steps"), int) and steps > MAX_REPEATS:
        raise ValueError(f"steps = {steps} is past the limit of {MAX_REPEATS:,}.")
    return {key.replace("-", "_"): _as_number(value) for key, value in table.items()}


def _as_number(value: Any) -> Any:
    return number(value) if isinstance(value, str) and _FRACTION.fullmatch(value) else value


def check_known(complaint: str, name: str, known: Collection[str]) -> None:
    """Raise ValueError with `complaint` and the nearest known name, unless `name` is known."""
    if name not in known:
        nearest = get_close_matches(name, known, n=1, cutoff=0)
        advice = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(f"{complaint} {name!r}.{advice}")


def _explained(error: ValidationError, from_file: Collection[str], path: Path | None) -> str:
    first = error.errors()[0]
    reason = first["msg"].removeprefix("Value error, ")
    if not first["loc"]:
        return f"{reason}."
    option = str(first["loc"][0])
    if first["type"] == "missing":
        return f"--{flag_name(option)} is required."
    place = f"In {path}, " if option in from_file else "--"
    return f"{place}{flag_name(option)}: {reason}."


_FIRST_HEADINGS = ("rows", "audit", "hardening", "report", "defense and output", "data", "training")


def add_flags(parser: argparse.ArgumentParser, schema: type[Command], *, show_all: bool) -> None:
    """Add a command's flags. The parser then returns only the text of those that were given."""
    groups = {heading: parser.add_argument_group(heading) for heading in _FIRST_HEADINGS}
    for name, field in schema.model_fields.items():
        flag = next((entry for entry in field.metadata if isinstance(entry, Flag)), None)
        if flag is None:
            continue
        keywords: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
        if show_all or flag.common or name in schema.also_common:
            keywords["help"] = _with_default(flag.help, field)
        if field.annotation is bool:
            keywords["action"] = "store_true"
        else:  # A list is one text with commas, so that a later flag replaces an earlier one.
            keywords |= {"metavar": flag.metavar, "choices": _choices(field.annotation)}
        if (heading := _heading(schema, name)) not in groups:
            groups[heading] = parser.add_argument_group(heading)
        spelling = name if name == schema.positional else f"--{flag_name(name)}"
        groups[heading].add_argument(spelling, **keywords | flag.argparse)


def _heading(schema: type[Section], option: str) -> str:
    """Return the heading of the first section that has the option."""
    sections = (base for base in reversed(schema.__mro__) if issubclass(base, Section))
    return next(section.heading for section in sections if option in section.model_fields)


def _choices(annotation: Any) -> tuple[str, ...] | None:
    kinds = (annotation, *get_args(annotation))
    return next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), None)


def _with_default(text: str, field: FieldInfo) -> str:
    if field.is_required() or not field.default or "default:" in text or "(default" in text:
        return text
    return f"{text} (default: {value_text(field.default)})"
