"""Fingerprints of a user's code as it is loaded, which show when a stored result is stale.

A source file is not enough. A notebook has none, a module can be older than its file, and code
depends on values that it has read from elsewhere.
"""

import copyreg
import dis
import hashlib
import io
import os
import re
import sys
import threading
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from gccs_adapters.guard import seeded

from ..options.user_code import file_digest, import_object, is_library, source_digest
from ..rendering.progress import note
from ..storage.records import digest, tensor_bytes

_PLAIN = (type(None), type(...), bool, int, float, complex, str)
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_GRAPHS = (torch.jit.ScriptModule, torch.jit.ScriptFunction, torch.fx.GraphModule)
_BYTECODE = ("co_code", "co_consts", "co_names", "co_varnames", "co_exceptiontable", "co_argcount")

# Training can change a user's state, such as a counter or a list of losses, and that is no edit.
# This maps the digest that a table left behind in this process to the one that it began with.
_before_training: dict[str, str] = {}


class UserCode(AbstractContextManager["UserCode"]):
    """Records the state of the user's `module:name` objects at the start of a command.

    The command runs inside a `with` block on it.
    """

    def __init__(self, references: Iterable[str]) -> None:
        self.objects = {reference: import_object(reference) for reference in references}
        self.snapshots = {name: Snapshot(value) for name, value in self.objects.items()}

    def fingerprint(
        self, references: list[str], probe: Callable[[], object] = tuple, options: object = None
    ) -> str:
        """Return a digest of these objects, their options, the files that they name and a probe.

        The probe runs the code once. A file that it changes is a log, and so does not count. If
        anything cannot be compared, the digest is one that never comes again.
        """
        snapshots = [*(self.snapshots[name] for name in references), Snapshot(options)]
        sources = list(map(source_digest, references))
        files = {path: _stamp(path) for snapshot in snapshots for path in snapshot.files()}
        try:
            with seeded(0):
                snapshots.append(Snapshot(probe(), follows_globals=False))
        except Exception as error:  # If it is a real fault, the run itself will report it.
            return _never_again(references, f"failed on a trial batch ({error})")
        if kind := next(filter(None, (snapshot.unreadable for snapshot in snapshots)), None):
            return _never_again(references, f"holds a {kind}, whose state cannot be read")
        code = [_before_training.get(snapshot.digest, snapshot.digest) for snapshot in snapshots]
        inputs = [path for path, stamp in files.items() if stamp and _stamp(path) == stamp]
        return digest([sources, code, list(map(file_digest, inputs))])

    def digest(self) -> str:
        """Return one digest of all the objects and the files that they name, with no probe."""
        return self.fingerprint(list(self.objects))

    def __exit__(self, *_: object) -> None:
        """Record how this command changed the objects, so that the next does not see an edit."""
        for name, value in self.objects.items():
            start, end = self.snapshots[name].digest, Snapshot(value).digest
            if end != start:
                _before_training[end] = _before_training.get(start, start)


class Snapshot:
    """Computes a digest of an object and all that it refers to, the same in every process.

    It covers the bytecode, defaults, closures and globals of the user's functions, the members of
    their classes, and the state of instances. A library's function or class counts by its name.
    For a string in capitals, the environment variable of that name counts too.

    Attributes:
        unreadable: The type of a value whose state cannot be read, if there is one.
    """

    def __init__(self, value: object, *, follows_globals: bool = True) -> None:
        self.unreadable: str | None = None
        self._follows_globals, self._hash = follows_globals, hashlib.sha256()
        self._seen: dict[int, tuple[int, object]] = {}  # Holding a value keeps its id from reuse.
        self._names: set[str] = set()
        self._namespaces: list[dict[str, Any]] = []
        self._folders = {Path(): None}
        self._texts: dict[str, None] = {}
        self._is_library = cache(is_library)
        # A function such as random.random is a method of a global generator, and has its state.
        with seeded(0), warnings.catch_warnings(action="ignore"):
            self._read(value)
            self._read_namespaces()
        for text in filter(str.isidentifier, filter(str.isupper, self._texts)):
            self._hash.update(ascii(os.environ.get(text)).encode())
        self.digest = self._hash.hexdigest()

    def _read(self, value: Any) -> None:
        kind = type(value)
        if kind in _PLAIN:
            self._hash.update(ascii(value).encode() + b",")
            if kind is str:
                self._texts[value] = None
        elif kind in (bytes, bytearray, memoryview):
            self._hash.update(hashlib.sha256(value).digest())
        elif id(value) in self._seen:
            self._hash.update(b"#%d," % self._seen[id(value)][0])
        else:
            # Whether equal constants are one object depends on how a module was compiled.
            if kind not in (tuple, frozenset, CodeType):
                self._seen[id(value)] = len(self._seen), value
            self._hash.update(f"{kind.__name__}(".encode())
            try:
                for part in self._parts(value):
                    self._read(part)
            except Exception:  # Any object may refuse to give its state, with any error.
                self.unreadable = self.unreadable or kind.__name__
            self._hash.update(b")")

    def _parts(self, value: Any) -> Iterable[object]:
        """Return the values that make up this one."""
        if type(value) in (tuple, list):
            return list(value)
        if type(value) in (dict, MappingProxyType):
            return list(value.items())
        if type(value) in (set, frozenset):
            return sorted(value, key=repr)
        if isinstance(value, FunctionType | CodeType | type | ModuleType):
            return self._definition(value)
        return _state(value)

    def _definition(self, value: FunctionType | CodeType | type | ModuleType) -> Iterator[object]:
        if isinstance(value, CodeType):
            self._names.update(value.co_names)
            yield from (getattr(value, name) for name in _BYTECODE)
        elif isinstance(value, ModuleType):
            yield value.__name__
            if self._follows_globals and not self._is_library(value.__name__):
                self._namespaces.append(vars(value))
        elif isinstance(value, type):
            yield value.__qualname__, value.__bases__
            if not self._is_library(value.__module__):
                yield _members(vars(value))
        elif original := getattr(value, "_torchdynamo_orig_callable", None):
            yield original
        elif not self._is_library(value.__globals__.get("__name__", "")):
            yield value.__code__, value.__defaults__, value.__kwdefaults__, vars(value)
            yield _closure(value)
            if self._follows_globals:
                yield from self._globals(value)
        else:
            yield value.__globals__["__name__"], value.__code__.co_qualname
            yield _closure(value)  # A library's decorator holds the user's function here.

    def _globals(self, function: FunctionType) -> Iterator[object]:
        """Yield the globals that a function reads, and the loaded modules that it imports."""
        namespace = function.__globals__
        if file := namespace.get("__file__"):
            self._folders[Path(file).parent] = None
        for step in _instructions(function.__code__):
            if step.opname == "IMPORT_NAME":
                for name in (step.argval, f"{namespace.get('__package__')}.{step.argval}"):
                    if name.strip(".") in sys.modules and not self._is_library(name):
                        yield sys.modules[name.strip(".")]
            elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                if step.argval in ("globals", "eval"):  # It may read any of them.
                    yield _members(namespace)
                elif step.argval in namespace:
                    yield step.argval, namespace[step.argval]

    def _read_namespaces(self) -> None:
        """Read each attribute of the user's modules whose name the code mentions."""
        done: set[tuple[int, str]] = set()
        while new := [
            (number, name)
            for number, namespace in enumerate(self._namespaces)
            for name in sorted(namespace.keys() & {*self._names, *self._texts})
            if (number, name) not in done and not name.startswith("__")
        ]:
            done.update(new)
            for number, name in new:
                self._read((name, self._namespaces[number][name]))

    def files(self) -> list[Path]:
        """Return the files that the strings and paths name, apart from logs and empty files.

        A name may be relative to this folder, to the code's, or to one that the code names.
        """
        named = list(_existing(self._folders, self._texts))
        folders = dict.fromkeys(path for path in named if path.is_dir())
        # The tail of a formatted string begins with a slash.
        inside = _existing([*self._folders, *folders], [text.lstrip("/") for text in self._texts])
        files = (path for path in dict.fromkeys([*named, *inside]) if path.is_file())
        return [file for file in files if file.suffix != ".log" and file.stat().st_size]


def _existing(folders: Iterable[Path], names: Iterable[str]) -> Iterator[Path]:
    for folder, name in product(folders, names):
        with suppress(OSError, ValueError, RuntimeError):  # Most strings are not paths.
            if os.access(path := folder / Path(name).expanduser(), os.R_OK):
                yield path.resolve()


def _state(value: Any) -> Iterable[object]:
    """Return the state of an instance: what pickle would store, where no case below applies."""
    if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
        return str(value.dtype), tuple(value.shape), tensor_bytes(value)
    if isinstance(value, _GRAPHS):  # TorchScript numbers the classes that it has compiled so far.
        code = re.sub(r"___torch_mangle_\d+\.", "", getattr(value, "code", ""))
        if isinstance(value, nn.Module):
            return code, dict(value.state_dict()), list(value.children())
        return [code]
    if isinstance(value, nn.Module):
        if "_orig_mod" in value._modules:  # It comes from torch.compile.
            return [value._orig_mod]
        # A hook's key is a counter of the whole process.
        state = {
            name: list(part.values()) if "_hooks" in name and isinstance(part, dict) else part
            for name, part in vars(value).items()
        }
        return type(value), state
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, os.PathLike):
        return [os.fspath(value)]
    if isinstance(value, _LOCKS) or (isinstance(value, io.TextIOBase) and value.writable()):
        return []
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # It is known by its name, as a function with a cache is.
        return reduced, getattr(value, "__wrapped__", None)
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _never_again(references: list[str], reason: str) -> str:
    """Say why no result can be reused, and return a random digest that matches none."""
    note(f"{' or '.join(references)} {reason}. An edit could go unseen, so no result is reused.")
    return uuid.uuid4().hex[:16]


def _members(namespace: Mapping[str, object]) -> dict[str, object]:
    """Return a class's or a module's members, without what Python keeps there for itself."""
    return {
        name: value
        for name, value in namespace.items()
        if isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))
    }


def _closure(function: FunctionType) -> list[object]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    return values


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of a function and of the functions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        return path.stat().st_mtime_ns, path.stat().st_size
    return None
