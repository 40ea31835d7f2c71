"""A command's flags, which pydantic-settings builds from its schema."""

import argparse
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo
from pydantic_settings import CliSettingsSource

from ._section import Flag, Section
from ._shared import Command

_FIRST_HEADINGS = ("rows", "audit", "hardening", "report", "defense and output", "data", "training")


def add_flags(parser: argparse.ArgumentParser, schema: type[Command], show_all: bool) -> None:
    """Add a command's flags. The parser then returns only the text of those that were given."""
    groups = {heading: parser.add_argument_group(heading) for heading in _FIRST_HEADINGS}

    def add(_parser: object, *spellings: str, dest: str, **built: Any) -> None:
        field = schema.model_fields[dest]
        flag = next((one for one in field.metadata if isinstance(one, Flag)), None)
        if flag is None:
            return
        keywords: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
        if show_all or flag.common or dest in schema.also_common:
            keywords["help"] = _with_default(flag.help, field)
        # A list is one text with commas, so that a later flag replaces an earlier one.
        if built.get("action", "append") == "append":
            keywords |= {"metavar": flag.metavar, "choices": _choices(field.annotation)}
        else:
            keywords["action"] = built["action"]
        if flag.argparse.get("action") is argparse.BooleanOptionalAction:  # It adds --no- itself.
            spellings = tuple(one.replace("--no-", "--") for one in spellings)
        if (heading := _heading(schema, dest)) not in groups:
            groups[heading] = parser.add_argument_group(heading)
        if dest == schema.positional:
            groups[heading].add_argument(dest, **keywords | flag.argparse)
        else:
            groups[heading].add_argument(*spellings, dest=dest, **keywords | flag.argparse)

    CliSettingsSource(
        schema,  # type: ignore[arg-type]
        root_parser=parser,
        add_argument_method=add,
        cli_kebab_case=True,
        cli_implicit_flags="toggle",
    )


def _heading(schema: type[Section], option: str) -> str:
    """Return the heading of the first section that has the option."""
    sections = (one for one in reversed(schema.__mro__) if issubclass(one, Section))
    return next(one.heading for one in sections if option in one.model_fields)


def _choices(annotation: Any) -> tuple[str, ...] | None:
    kinds = (annotation, *get_args(annotation))
    return next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), None)


def _with_default(text: str, field: FieldInfo) -> str:
    if field.is_required() or not field.default or "default:" in text or "(default" in text:
        return text
    values = field.default if isinstance(field.default, tuple) else (field.default,)
    shown = (f"{value:g}" if isinstance(value, float) else str(value) for value in values)
    return f"{text} (default: {','.join(shown)})"
