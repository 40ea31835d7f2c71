"""Reading and rewriting a file of weights as people save it, without running anything in it."""

import pickle
import pkgutil
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ._hardened import METADATA_KEY

Weights = dict[str, Tensor]

_SAVE = "torch.save(model.state_dict(), 'weights.pth')"
_MOST_NESTING = 4
# torch.save never compresses, so an archive that unpacks to much more is not one of its files.
_MOST_UNPACKED_RATIO, _ALWAYS_UNPACKED = 4, 2**28


class _Skipped:
    """Stands in for a run's settings and scores, so that the real classes are never called."""

    stands_for: str
    state: object = None

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __reduce__(self) -> tuple[Any, ...]:
        """It is written back as it was read."""
        arguments = (
            one.original() if isinstance(one, type) and issubclass(one, _Skipped) else one
            for one in vars(self).get("arguments", ())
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
    *(
        f"numpy.{core}.multiarray.{name}"
        for core in ("core", "_core")
        for name in ("scalar", "_reconstruct")
    ),
    *(
        f"{module}.{name}Path"
        for module in ("pathlib", "pathlib._local")
        for name in ("Posix", "Windows")
    ),
]
_SKIPPED_DICTS = [
    f"{package}.utilities.{name}.AttributeDict"
    for package, name in [
        ("lightning.fabric", "data"),
        ("lightning_fabric", "data"),
        ("pytorch_lightning", "parsing"),
    ]
]


@dataclass(frozen=True)
class WeightsFile:
    path: Path
    weights: dict[str, Weights]  # Every dict of tensors, by the keys that lead to it.
    settings: list[dict[str, object]]  # The other dicts.


def read_weights(path: Path) -> WeightsFile:
    weights, settings = {}, []
    for name, mapping in _dicts(_read(path), "", _MOST_NESTING, set()):
        items = {key: value for key, value in mapping.items() if isinstance(key, str)}
        if tensors := OrderedDict((k, v) for k, v in items.items() if isinstance(v, Tensor)):
            # torch.save keeps the names of the modules, even of those that have no weights.
            tensors._metadata = getattr(mapping, "_metadata", None)  # type: ignore[attr-defined]
            weights[name] = tensors
        if len(tensors) < len(items) or set(items) == {"mean", "std"}:
            settings.append(items)
    if not weights:
        raise ValueError(f"{path} holds no named weights. Save them with {_SAVE}.")
    return WeightsFile(path, dict(weights), settings)


def write_weights(path: Path, like: Path, changes: Mapping[str, Weights]) -> None:
    """A copy of the file `like`, with some tensors replaced in each of these dicts."""
    content: Any = _read(like)
    for name, mapping in list(_dicts(content, "", _MOST_NESTING, set())):
        mapping.update(changes.get(name, {}))  # type: ignore[attr-defined]
    if not _is_safetensors(like):
        torch.save(content, path)
        return
    with safe_open(like, framework="pt") as file:
        metadata = {
            key: text for key, text in (file.metadata() or {}).items() if key != METADATA_KEY
        }
    safetensors.torch.save_file(content, path, metadata or None)


def _is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"  # Its header follows the header's length.


def _read(path: Path) -> object:
    if _is_safetensors(path):
        try:
            return safetensors.torch.load_file(path)
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated or damaged ({error}).") from error
    stand_ins: list[Any] = [
        (type("_Skipped", (_Skipped,), {"stands_for": name}), name) for name in _SKIPPED
    ]
    stand_ins += [(_SkippedDict, name) for name in _SKIPPED_DICTS]
    try:
        mapped = zipfile.is_zipfile(path) and _is_plain_archive(path)
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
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


def _is_plain_archive(path: Path) -> bool:
    """Whether it can be mapped. It refuses what torch.load must not be given."""
    with zipfile.ZipFile(path) as archive:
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
    return all(entry.compress_type == zipfile.ZIP_STORED for entry in entries)


def _dicts(
    value: object, name: str, depth: int, seen: set[int]
) -> Iterator[tuple[str, Mapping[Any, object]]]:
    value = value.state if isinstance(value, _Skipped) else value
    if not isinstance(value, Mapping | list | tuple) or depth < 0 or id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, Mapping):
        yield name, value
    for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from _dicts(inner, f"{name}.{key}".lstrip("."), depth - 1, seen)
