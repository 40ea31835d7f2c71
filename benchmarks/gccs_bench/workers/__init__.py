"""The processes that torchrun started, or just this one. docs/devices.md has their promises."""

from ._joining import joined_workers
from ._workers import DEFAULT_TIMEOUT, Workers

__all__ = ["DEFAULT_TIMEOUT", "Workers", "joined_workers"]
