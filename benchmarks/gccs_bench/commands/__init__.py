"""One module for each subcommand, with `add_options` and `run`."""

from ._config import Config

__all__ = ["Config"]
