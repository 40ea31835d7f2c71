"""Writing files atomically, reading checkpoints, and the limits on what a file may ask for."""

import json
import math
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

FORMAT_VERSION = 1
_CONFIG_KEY = "gccs_plugin"


def write_atomically(path: Path, content: bytes) -> None:
    with replacing(path) as partial, partial.open("xb") as file:
        file.write(content)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which then replaces `path` whole or not at all."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {path.parent} does not exist.")
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def checkpoint_bytes(tensors: dict[str, Tensor], config: dict[str, Any]) -> bytes:
    metadata = {_CONFIG_KEY: json.dumps({"format_version": FORMAT_VERSION, **config})}
    return safetensors.torch.save(plain_tensors(tensors), metadata)


def plain_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous copies, since safetensors refuses tied and channels-last tensors."""
    return {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the config of a checkpoint that this package wrote."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no checkpoint file at {path}.")
    try:
        with safe_open(path, framework="pt") as file:
            config = _parse_config(path, file.metadata() or {})
            # They are cloned, so that the model does not depend on a mapped file.
            return {name: file.get_tensor(name).clone() for name in file.keys()}, config  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated or is not a safetensors file ({error}). Files from torch.save "
            "are never opened here; `gccs audit FILE --model NAME` reads their weights."
        ) from error


def parsed_checkpoint(content: bytes) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Undo `checkpoint_bytes`. Such a file starts with its header's length and its header."""
    try:
        tensors = safetensors.torch.load(content)
    except SafetensorError as error:
        raise ValueError(f"It is truncated or is not a safetensors file ({error}).") from error
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return tensors, _parse_config("It", header.get("__metadata__", {}))


def config_in(path: Path, metadata: dict[str, str]) -> dict[str, Any] | None:
    """Return a checkpoint's config, or None if this package did not write the file."""
    return _parse_config(path, metadata) if _CONFIG_KEY in metadata else None


def _parse_config(path: Path | str, metadata: dict[str, str]) -> dict[str, Any]:
    if _CONFIG_KEY not in metadata:
        raise ValueError(f"{path} is a safetensors file, but gccs_plugin.save did not write it.")
    try:
        config = json.loads(metadata[_CONFIG_KEY])
        newer = config["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} has a damaged config ({error!r}).") from error
    if newer:
        raise ValueError(
            f"{path} has format version {config['format_version']}, newer than this release's "
            f"{FORMAT_VERSION}. Upgrade gccs-plugin."
        )
    return config


MAX_CLASSES = 100_000
MAX_IMAGE_VALUES = 3 * 2048 * 2048
# A library's network may have this many extra weights, in heads that a checkpoint has dropped.
_SPARE_WEIGHTS = 30_000_000


def check_classes(count: int, source: object) -> None:
    if count > MAX_CLASSES:
        raise ValueError(f"{source} has {count:,} classes; the limit is {MAX_CLASSES:,}.")


def check_image_shape(shape: Sequence[int], source: object) -> None:
    if min(shape) < 1 or math.prod(shape) > MAX_IMAGE_VALUES:
        raise ValueError(
            f"{source} has images of shape {tuple(shape)}; the limit is {MAX_IMAGE_VALUES:,} "
            "values an image."
        )


def built_within(build: Callable[[], nn.Module], stored_values: int) -> nn.Module:
    """Build a network that a file names, unless it is far larger than the file's weights."""
    try:
        with torch.device("meta"):
            size = sum(weight.numel() for weight in build().parameters())
    except (RuntimeError, NotImplementedError):  # RegNet computes its widths with tensors.
        size = 0
    if size > 2 * stored_values + _SPARE_WEIGHTS:
        raise ValueError(
            f"It asks for a network of {size:,} weights, past the limit for a file that holds "
            f"{stored_values:,}."
        )
    return build()
