"""One module for each subcommand. Its `run` takes checked options, and returns what to print."""

from ._failure import Failure
from ._printing import show

__all__ = ["Failure", "show"]
