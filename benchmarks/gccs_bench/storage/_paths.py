"""Paths as a report shows them: never absolute, since reports are passed around."""

import os
import re
import shlex
from contextlib import suppress
from pathlib import Path, PurePath, PureWindowsPath


def public_path(path: Path, top: Path | None = None) -> str:
    """Return a path that is safe to show.

    A relative path stays as it is. An absolute one starts at the name of `top` if it lies there,
    and is otherwise cut to its last name.
    """
    if not path.is_absolute():
        return path.as_posix()
    if top is not None and path.is_relative_to(top.absolute()):
        return PurePath(top.absolute().name, path.relative_to(top.absolute())).as_posix()
    return path.name


def public_argument(value: object) -> object:
    """Return an option's value, with each absolute path in it cut to its last name."""
    if isinstance(value, list | tuple):
        return type(value)(map(public_argument, value))
    if isinstance(value, dict):
        return {public_argument(key): public_argument(inner) for key, inner in value.items()}
    if not isinstance(value, str | os.PathLike):
        return value
    text = str(os.fspath(value))
    path = PureWindowsPath(text)  # This class reads both Windows and POSIX paths.
    return f"…/{path.name}" if path.root else text


def public_command(command: str) -> str:
    if command.startswith("gccs "):
        with suppress(ValueError):
            return shlex.join(map(_public_word, shlex.split(command)))
    return command


def _public_word(word: str) -> str:
    flag, value = re.fullmatch(r"(--[\w-]+=)?(.*)", word, re.DOTALL).groups("")  # type: ignore[union-attr]
    return flag + ",".join(str(public_argument(part)) for part in value.split(","))
