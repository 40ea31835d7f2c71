"""One module for each subcommand, with `add_options` and `run`."""

from ._config import Config
from ._failure import Failure

__all__ = ["Config", "Failure"]
