"""One module for each subcommand. Its `run` takes checked options, and returns what to print."""

from ._ending import Failure, show

__all__ = ["Failure", "show"]
