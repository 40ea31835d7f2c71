"""One module for each subcommand. Its `run` takes checked options, and returns what to print."""

from ._failure import Failure

__all__ = ["Failure"]
