"""A user's functions and classes, named as `module:name`, and the files that they depend on."""

import ast
import hashlib
import importlib
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

_DIGITS = 16
OUR_PACKAGES = ("gccs_plugin", "gccs_adapters", "gccs_bench")
_LIBRARY_FOLDERS = (
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
)


class _UserFile(NamedTuple):
    module: str
    path: Path
    digest: str


# This holds each reference's files as they were when this process first looked at them.
_imported: dict[str, list[_UserFile]] = {}


def import_object(reference: str) -> Any:
    """Return the object that `module:name` names. The module may be in the current folder."""
    if "" not in sys.path:  # A named folder would go on hiding the next one after a chdir.
        sys.path.append("")
    try:
        module = importlib.import_module(_module_name(reference))
        return getattr(module, reference.partition(":")[2])
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"Cannot import {reference!r} as module:name ({error}).") from error


def source_digest(reference: str) -> str | None:
    """Return a digest of the source files of this module and of the user's that it imports."""
    home = getattr(import_object(reference), "__module__", None) or ""
    if reference not in _imported:
        files = _user_modules(_module_name(reference)).items()
        _imported[reference] = [_UserFile(name, path, file_digest(path)) for name, path in files]
    in_order = sorted(_imported[reference], key=lambda file: (file.module != home, file.module))
    return "-".join(file.digest[:_DIGITS] for file in in_order) or None


def reload_edited_modules() -> None:
    """Reload the user's modules whose files have changed since an earlier command used them."""
    for reference, files in list(_imported.items()):
        if any(_file_of(file.module) != file.path for file in files):
            del _imported[reference]  # The name now means another module.
        elif any(file_digest(file.path) != file.digest for file in files):
            for name in (file.module for file in files):
                if name in sys.modules and name != "__main__" and not _is_ours(name):
                    importlib.reload(sys.modules[name])
            del _imported[reference]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _module_name(reference: str) -> str:
    return reference.partition(":")[0].removesuffix(".py")


def _user_modules(first: str) -> dict[str, Path]:
    """Return the files of a module and of the user's that it imports, each after its imports."""
    found: dict[str, Path] = {}
    seen = set()

    def visit(name: str) -> None:
        if name in seen or (name != first and is_library(name)):
            return
        seen.add(name)
        if path := _file_of(name):
            for imported in _imports(name, path):
                visit(imported)
            found[name] = path

    visit(first)
    return found


def _is_ours(name: str) -> bool:
    return name.partition(".")[0] in OUR_PACKAGES


def is_library(module: str) -> bool:
    """Tell whether a module is installed or is this project's, and so is not the user's own."""
    package = module.partition(".")[0]
    if _is_ours(package) or package in sys.stdlib_module_names:
        return True
    with suppress(ImportError, ValueError):
        if spec := find_spec(package):
            places = [spec.origin] if spec.origin else spec.submodule_search_locations or []
            return any(
                Path(place).is_relative_to(top) for place in places for top in _LIBRARY_FOLDERS
            )
    return False


def _file_of(name: str) -> Path | None:
    origin = getattr(sys.modules.get(name), "__file__", None)
    with suppress(ImportError, ValueError, AttributeError):  # It may name a function.
        origin = origin or getattr(find_spec(name), "origin", None)
    return Path(origin) if origin and Path(origin).is_file() else None


def _imports(name: str, path: Path) -> Iterator[str]:
    """Yield a module's package, the modules among its globals, and all that it imports."""
    parent = name.rpartition(".")[0]
    if parent:
        yield parent
    values = vars(sys.modules[name]).values() if name in sys.modules else ()
    is_package = path.stem == "__init__"
    if not is_package:  # A package's globals gain whichever of its modules anyone imports.
        yield from (value.__name__ for value in list(values) if isinstance(value, ModuleType))
    with suppress(SyntaxError, ValueError):  # It may be compiled, or never imported.
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):
                    written = "." * node.level + (node.module or "")
                    yield (module := resolve_name(written, name if is_package else parent))
                    yield from (f"{module}.{alias.name}" for alias in node.names)
