"""The processes that torchrun started, or just this one. docs/devices.md has their promises."""

from ._joining import joined_workers
from ._workers import Workers

__all__ = ["Workers", "joined_workers"]
