"""A user's functions and classes, named as `module:name`."""

import hashlib
import importlib
import inspect
import sys
from pathlib import Path
from typing import Any


def import_object(reference: str) -> Any:
    """What `module:name` refers to. The module may be in the current folder."""
    module, _, name = reference.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module.removesuffix(".py")), name)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot import {reference!r} as module:name ({error}).") from error


def source_digest(reference: str) -> str | None:
    """Of the file that `module:name` names."""
    module = inspect.getmodule(import_object(reference))
    file = getattr(module, "__file__", None)
    return file_digest(Path(file)) if file else None


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
