"""Write docs/api.md from the docstrings of the public names. `make docs` runs it."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parent.parent / "docs" / "api.md"

_OPENING = """\
# API

<!-- `make docs` writes this page from the docstrings, so edit those. -->

Images are float tensors of shape N×C×H×W with values in [0, 1]. Labels are class indices, and
accuracies are fractions. Only the names on this page are public. Any other module or name may
change."""
_PACKAGES = ("gccs_plugin", "gccs_adapters", "gccs_bench")
_LINE_LENGTH = 88


def api_page() -> str:
    """Return the page, which has a section for each package and an entry for each public name."""
    parts = [_OPENING]
    for package in map(import_module, _PACKAGES):
        parts += [f"## {package.__name__}", _markdown(package)]
        for name in package.__all__:
            parts += _entry(f"{package.__name__}.{name}", getattr(package, name))
    parts += _entry("gccs_bench.cli.main", import_module("gccs_bench.cli").main)
    return "\n\n".join(parts) + "\n"


def _entry(name: str, value: Any) -> Iterator[str]:
    """Yield the paragraphs for a function, or for a class and its documented methods."""
    yield f"### {name}"
    if not inspect.isclass(value) or value.__module__.startswith("gccs_plugin"):
        yield _call(value.__name__, value)
    yield _markdown(value)
    for member_name, member in _members(value).items():
        if member_name.startswith("_") or not member.__doc__:
            continue
        if isinstance(member, property):
            yield f"**`{member_name}`** — {_markdown(member)}"
        elif inspect.isfunction(member):
            yield f"**`{member_name}({', '.join(_parameters(member))})`** — {_markdown(member)}"


def _members(value: Any) -> dict[str, Any]:
    """Return what a class defines, or inherits from another class of ours."""
    ours = [kind for kind in getattr(value, "__mro__", ()) if kind.__module__.startswith(_PACKAGES)]
    return {name: member for kind in reversed(ours) for name, member in vars(kind).items()}


def _call(name: str, function: Any) -> str:
    """Return the signature as a block of code, with a line for each parameter if it is long."""
    parameters = _parameters(function)
    call = f"{name}({', '.join(parameters)})"
    if len(call) > _LINE_LENGTH:
        call = "".join([f"{name}(\n", *(f"    {parameter},\n" for parameter in parameters), ")"])
    return textwrap.indent(call, "    ")


def _parameters(function: Any) -> list[str]:
    """Return the parameters with their defaults, and without their annotations."""
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    written = list(map(str, parameters))
    kinds = [parameter.kind for parameter in parameters]
    if inspect.Parameter.KEYWORD_ONLY in kinds and inspect.Parameter.VAR_POSITIONAL not in kinds:
        written.insert(kinds.index(inspect.Parameter.KEYWORD_ONLY), "*")
    return written


def _markdown(value: Any) -> str:
    """Return a docstring with its Args and Attributes as lists."""
    text = inspect.cleandoc(value.__doc__)
    text = text.replace("Args:\n", "Arguments:\n\n").replace("Attributes:\n", "Attributes:\n\n")
    text = re.sub(r"^ {4}([*\w]+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^ {8}", "  ", text, flags=re.MULTILINE)


if __name__ == "__main__":
    PAGE.write_text(api_page(), encoding="utf-8")
