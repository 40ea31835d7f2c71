"""Reading and rewriting a file of weights as people save it, without running anything in it."""

import hashlib
import json
import pickle
import pkgutil
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from .stored import CLASS_KEYS


def without_root(text: str) -> str:
    """Cut an absolute path to its last name, and return any other text as it is."""
    is_absolute = PurePosixPath(text).is_absolute() or PureWindowsPath(text).is_absolute()
    return PureWindowsPath(text).name or text if is_absolute else text


def relative_name(name: str, folder: Path) -> str:
    """Rewrite an absolute path so that `found_near` finds it from `folder`, if it lies near."""
    if not (path := Path(name).expanduser()).is_absolute():
        return name
    path = path.resolve()
    # The root is left out, since a path from there reveals as much as the absolute one.
    shared = (parent for parent in folder.resolve().parents[:-1] if parent in path.parents)
    # Without its dot, a path such as models/base could be taken for a name on a hub.
    return f"./{path.relative_to(next(shared, path.parent)).as_posix()}"


def found_near(name: str, folder: Path) -> str:
    """Return the folder that `relative_name` called `name`, or else `name` as it is."""
    near = (parent / name for parent in folder.resolve().parents[:-1] if name.startswith("./"))
    return str(next(filter(Path.is_dir, near), name))


Weights = dict[str, Tensor]
METADATA_KEY = "gccs_hardening"  # Hardening stores its record under this key.

_SAVE = "torch.save(model.state_dict(), 'weights.pth')"
_MOST_NESTING = 4
# torch.save never compresses, so an archive that unpacks to much more is not one of its files.
_MOST_UNPACKED_RATIO, _ALWAYS_UNPACKED = 4, 2**28


class _Skipped:
    """Stands in for a run's settings and scores, so that their classes are never called."""

    stands_for: str
    state: object = None

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the object as the one that it stands in for."""
        arguments = (
            part.original() if isinstance(part, type) and issubclass(part, _Skipped) else part
            for part in vars(self).get("arguments", ())
        )
        return self.original(), tuple(arguments), self.state

    @classmethod
    def original(cls) -> object:
        name = cls.stands_for.replace("._local", "").replace("numpy.core", "numpy._core")
        return pkgutil.resolve_name(name)


class _SkippedDict:
    def __new__(cls, *_: object) -> Any:
        return OrderedDict()


_SKIPPED = [
    "argparse.Namespace",
    "types.SimpleNamespace",
    "datetime.datetime",
    "numpy.dtype",
    "numpy.ndarray",
    "numpy.core.multiarray.scalar",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray.scalar",
    "numpy._core.multiarray._reconstruct",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "pathlib._local.PosixPath",
    "pathlib._local.WindowsPath",
]
_SKIPPED_DICTS = [
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
]


@dataclass(frozen=True)
class WeightsFile:
    """Holds all of a file in memory, so the file itself may be replaced or deleted.

    Attributes:
        path: Where it was read from.
        sha256: The digest of its bytes.
        content: The object that it holds.
        metadata: The text that a safetensors file has in its header.
        is_safetensors: Whether it is a safetensors file, and not one of `torch.save`.
        weights: Every dict of tensors in `content`, by the keys that lead to it.
        settings: Every dict that holds other values, by the keys that lead to it.
    """

    path: Path
    sha256: str
    content: Any
    metadata: dict[str, str]
    is_safetensors: bool
    weights: dict[str, Weights]
    settings: dict[str, dict[str, Any]]


def read_weights(path: Path) -> WeightsFile:
    """Read a safetensors or `torch.save` file, and find each dict of weights or settings in it."""
    with path.open("rb") as file:
        # A safetensors file starts with eight bytes for its header's length, and then the header.
        is_safetensors = file.read(9)[8:] == b"{"
        file.seek(0)
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        file.seek(0)
        content, metadata = (
            _read_safetensors(path, file.read()) if is_safetensors else (_unpickled(path, file), {})
        )
    weights: dict[str, Weights] = {}
    settings = {}
    for name, mapping in _dicts(content, "", _MOST_NESTING, set()):
        items = {key: value for key, value in mapping.items() if isinstance(key, str)}
        if tensors := OrderedDict(
            (key, value) for key, value in items.items() if isinstance(value, Tensor)
        ):
            # torch.save keeps the names of the modules, even of those that have no weights.
            tensors._metadata = getattr(mapping, "_metadata", None)  # type: ignore[attr-defined]
            weights[name] = tensors
        if len(tensors) < len(items) or set(items) == {"mean", "std"}:
            settings[name] = items
    if not weights:
        raise ValueError(f"{path} holds no named weights. Save them with {_SAVE}.")
    return WeightsFile(path, sha256, content, metadata, is_safetensors, weights, settings)


def write_weights(path: Path, like: WeightsFile, changes: Mapping[str, Weights]) -> None:
    """Write the content of `like`, after replacing some tensors in each of the named dicts."""
    for name, mapping in list(_dicts(like.content, "", _MOST_NESTING, set())):
        mapping.update(changes.get(name, {}))  # type: ignore[attr-defined]
    if like.is_safetensors:
        metadata = {key: text for key, text in like.metadata.items() if key != METADATA_KEY}
        safetensors.torch.save_file(like.content, path, without_roots(metadata) or None)
    else:
        torch.save(without_roots(like.content), path)


def without_roots(value: Any, seen: set[int] | None = None) -> Any:
    """Cut each absolute path in `value` to its last name. Dicts and lists change in place."""
    if isinstance(value, str):
        return without_root(value)
    seen = set() if seen is None else seen
    if type(value) is tuple:
        return tuple(without_roots(item, seen) for item in value)
    if id(value) in seen or not isinstance(value, list | dict | _Skipped):
        return value
    seen.add(id(value))
    if isinstance(value, list):
        value[:] = [without_roots(item, seen) for item in value]
    elif isinstance(value, dict):
        # The name of a class may look like a path, as Open Images' /m/01g317 does.
        items = [
            (key, item) if key in CLASS_KEYS else without_roots((key, item), seen)
            for key, item in value.items()
        ]
        value.clear()
        value.update(items)
    elif value.stands_for.endswith("Path"):
        value.arguments = (without_root("/".join(map(str, value.arguments)).replace("//", "/")),)
    else:
        value.state = without_roots(value.state, seen)
    return value


def _read_safetensors(path: Path, data: bytes) -> tuple[Weights, dict[str, str]]:
    try:
        tensors = safetensors.torch.load(data)
    except (SafetensorError, KeyError) as error:
        raise ValueError(f"{path} is truncated or damaged ({error}).") from error
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return dict(sorted(tensors.items())), header.get("__metadata__") or {}


def _unpickled(path: Path, file: IO[bytes]) -> object:
    """Load a `torch.save` file with `weights_only`, and placeholders for common classes."""
    stand_ins: list[Any] = [
        (type("_Skipped", (_Skipped,), {"stands_for": name}), name) for name in _SKIPPED
    ]
    stand_ins += [(_SkippedDict, name) for name in _SKIPPED_DICTS]
    try:
        if zipfile.is_zipfile(file):
            _check_archive(path, file)
        file.seek(0)
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise ValueError(
                f"{path} holds a pickled whole model or other object ({named[1]}), and unpickling "
                f"can run code. Where you trust it, save the weights alone: {_SAVE}."
            ) from error
        raise ValueError(
            f"{path} is not a file of plain weights. Save them with {_SAVE}."
        ) from error
    except (RuntimeError, EOFError, IndexError, KeyError, OSError, zipfile.BadZipFile) as error:
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise ValueError(f"{path} is truncated, or holds no PyTorch weights ({cause}).") from error


def _check_archive(path: Path, file: IO[bytes]) -> None:
    """Refuse an archive that holds code, or that would unpack to far more than its size."""
    with zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
    if any(entry.filename.endswith(("constants.pkl", "archive_format")) for entry in entries):
        raise ValueError(
            f"{path} is a whole TorchScript or exported model, which is code. Load it in a "
            f"module:factory of your own, or save the weights alone: {_SAVE}."
        )
    unpacked = sum(entry.file_size for entry in entries)
    if unpacked > max(_ALWAYS_UNPACKED, _MOST_UNPACKED_RATIO * path.stat().st_size):
        raise ValueError(
            f"{path} unpacks to {unpacked:,} bytes, past the limit of {_MOST_UNPACKED_RATIO} times "
            "its size."
        )


def _dicts(
    value: object, name: str, depth: int, seen: set[int]
) -> Iterator[tuple[str, Mapping[Any, object]]]:
    """Yield each mapping within `value`, with the keys that lead to it."""
    value = value.state if isinstance(value, _Skipped) else value
    if not isinstance(value, Mapping | list | tuple) or depth < 0 or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Mapping):
        yield name, value
    for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from _dicts(inner, f"{name}.{key}".lstrip("."), depth - 1, seen)
