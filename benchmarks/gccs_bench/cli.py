"""The `gccs` command."""

import argparse
import shlex
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress

import torch

from gccs_adapters.attacks import AttackError
from gccs_plugin import __version__
from gccs_plugin.torch_guards.kernels import deterministic

from .commands import Config, Failure, audit, report, table, train
from .progress import note, showing_progress

__all__ = ["main"]

_COMMANDS = {"table": table, "train": train, "audit": audit, "report": report}
_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `gccs` command, and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    parser, commands = _parsers()
    configured = arguments
    try:
        config = Config.named_in(arguments)
        if arguments and arguments[0] in commands:
            configured = [*arguments, *config.arguments(commands[arguments[0]])]
    except (ValueError, OSError) as error:
        print(f"gccs: error: {error}", file=sys.stderr)
        return 2
    options = parser.parse_args(configured)
    options.config, options.command_line = config, shlex.join(["gccs", *arguments])
    try:
        kernels = deterministic() if vars(options).get("deterministic") else nullcontext()
        with showing_progress(), warnings.catch_warnings(), kernels:
            warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
            # The commands give this advice themselves, with the flag's name.
            warnings.filterwarnings("ignore", "With .* classes the published")
            text = _COMMANDS[options.command].run(options)
    except Failure as failure:
        _print(failure.text)
        print(f"gccs {options.command}: {failure}", file=sys.stderr)
        return failure.status
    except KeyboardInterrupt:
        print("Interrupted. Finished work is kept: run the same command to go on.", file=sys.stderr)
        return _INTERRUPTED
    except (ValueError, OSError, ModuleNotFoundError, AttackError, torch.OutOfMemoryError) as error:
        if options.traceback:
            raise
        print(f"gccs {options.command}: error: {error}", file=sys.stderr)
        return 2
    if text:
        _print(text)
    return 0


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except BrokenPipeError:  # As under `| head`. Left open, it would fail again at exit.
        with suppress(BrokenPipeError):
            sys.stdout.close()


def _parsers() -> tuple[argparse.ArgumentParser, Mapping[str, argparse.ArgumentParser]]:
    # No abbreviations: a new flag would break a script that relied on one.
    parser = argparse.ArgumentParser(prog="gccs", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=module.__doc__,
            description=module.__doc__,
            usage="%(prog)s [options]" + {"audit": " MODEL", "report": " results"}.get(name, ""),
            allow_abbrev=False,
        )
        module.add_options(command)
        command.add_argument("--config", metavar="FILE.toml", help="flags and options; a flag wins")
        command.add_argument("--traceback", action="store_true", help="show where an error arose")
    return parser, commands.choices
