"""Intermediate files with a checksum, so that a damaged one is noticed and made again."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

_CHECKSUM = "gccs_checksum"


def pack_json(text: str) -> bytes:
    checksum = zlib.crc32(json.dumps(json.loads(text)).encode())
    return f'{{"{_CHECKSUM}": {checksum}, "value": {text}}}'.encode()


def unpack_json(content: bytes) -> Any:
    """None if it is damaged."""
    try:
        plain = json.loads(content)
        is_whole = zlib.crc32(json.dumps(plain["value"]).encode()) == plain[_CHECKSUM]
    except (ValueError, LookupError, TypeError):
        return None
    return plain["value"] if is_whole else None


def pack_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    # safetensors refuses tied and channels-last tensors.
    plain = {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}
    return safetensors.torch.save(plain | {_CHECKSUM: torch.tensor(_checksum(plain))})


def unpack_tensors(content: bytes) -> dict[str, Tensor] | None:
    """None if it is damaged."""
    try:
        tensors = safetensors.torch.load(content)
        stored = int(tensors.pop(_CHECKSUM))
    except (SafetensorError, KeyError, ValueError, RuntimeError):
        return None
    return tensors if stored == _checksum(tensors) else None


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name, value in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name}{value.dtype}{value.shape}".encode(), checksum)
        checksum = zlib.crc32(value.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum
