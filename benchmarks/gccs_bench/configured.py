"""Building an attack or a part of a defense from a user's options."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from gccs_plugin.arguments.checks import check_choice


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
