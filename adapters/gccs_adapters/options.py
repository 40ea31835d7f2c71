"""The options of an attack or of a part of a defense, as a user gives them."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from gccs_plugin._support.checks import check_choice


def option_types(kind: Any) -> dict[str, Any]:
    """Return the types of a class's options, which are its dataclass fields."""
    return {f.name: f.type for f in fields(kind) if f.init} if is_dataclass(kind) else {}


def checked_options(
    owner: str, options: Mapping[str, Any], types: Mapping[str, Any]
) -> dict[str, Any]:
    """Refuse an option that `types` lacks, or a value of another type."""
    checked = {}
    for key, value in options.items():
        if not types:
            raise ValueError(f"{owner} has no options; got {key!r}.")
        check_choice(f"option of {owner}", key, list(types))
        try:
            checked[key] = TypeAdapter(types[key]).validate_python(value, strict=True)
        except ValidationError as error:
            advice = error.errors()[0]["msg"]
            raise ValueError(f"{key} of {owner} cannot be {value!r}. {advice}.") from error
    return checked
