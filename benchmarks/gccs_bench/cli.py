"""The `gccs` command. It imports torch only after the options have been checked."""

import argparse
import ctypes
import gc
import platform
import shlex
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from typing import IO, Any

from .commands.ending import Failure, show
from .options.commands import AuditCommand, Experiment, HardenCommand, ReportCommand, TrainCommand
from .options.parsing import add_flags, read_options
from .options.sections import Command
from .options.user_code import reload_edited_modules

__all__ = ["main"]

_SCHEMAS: dict[str, type[Command]] = {
    "table": Experiment,
    "train": TrainCommand,
    "audit": AuditCommand,
    "harden": HardenCommand,
    "report": ReportCommand,
}
_POSITIONALS = {"audit": " MODEL [MODEL ...]", "harden": " MODEL", "report": " FOLDER [FOLDER ...]"}
_BAD_INPUT, _INTERRUPTED = 2, 130
_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # These name two settings in glibc's malloc.h.


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the `gccs` command, and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    given = vars(_parser(arguments).parse_args(_with_classes_joined(arguments)))
    name, options = given.pop("command"), None
    try:
        options = read_options(_SCHEMAS[name], given)
        text = _run(name, options, shlex.join(["gccs", *arguments]))
    except Failure as failure:
        show(failure.text)
        print(f"gccs {name}: {failure}", *_notes(failure), file=sys.stderr)
        return failure.status
    except KeyboardInterrupt as interruption:
        print("Interrupted.", *_notes(interruption), file=sys.stderr)
        return _INTERRUPTED
    except Exception as error:
        if (options and options.traceback) or (explanation := _explanation(error)) is None:
            raise
        print(f"gccs {name}: error: {explanation}", *_notes(error), file=sys.stderr)
        return _BAD_INPUT
    if text:
        show(text)
    return 0


def run(arguments: Sequence[str] | None = None) -> int:
    """Call `main` as the entry point, with memory management tuned for the whole process."""
    # Importing torch makes millions of lasting objects. Searching them for garbage, then and at
    # the exit, takes a second.
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    if platform.libc_ver()[0] == "glibc":
        # By default, freed batches go back to the system, and every step faults their pages in.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
    try:
        return main(arguments)
    finally:
        gc.freeze()


def _run(name: str, options: Command, command_line: str) -> str:
    from .rendering.progress import note, showing_progress

    command = import_module(f".commands.{name}", __package__)
    reload_edited_modules()
    with showing_progress(), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"Warning: {message}")
        return command.run(options, command_line)


def _notes(error: BaseException) -> list[str]:
    """Return the notes that were added to the error, such as where the unfinished work is."""
    return getattr(error, "__notes__", [])


def _explanation(error: Exception) -> str | None:
    """Return the message for the user, or None if the error is a bug."""
    if isinstance(error, ValueError | OSError | ModuleNotFoundError):
        return str(error)
    from gccs_adapters.checks import AttackError
    from gccs_adapters.memory import is_out_of_memory

    if is_out_of_memory(error):
        return f"Memory ran out. Lower --batch-size or --image-size. {error}".rstrip()
    return str(error) if isinstance(error, AttackError) else None


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # Abbreviations are off, since a new flag would break a script that relied on one.
        super().__init__(allow_abbrev=False, **options)
        self.add_argument("--help-all", action="help", help="show every flag and exit")

    def print_help(self, file: IO[str] | None = None) -> None:  # type: ignore[override]
        show(self.format_help().rstrip())


def _with_classes_joined(arguments: list[str]) -> list[str]:
    """Write --classes -1,0,1 as one word, since argparse would take the list for a flag."""
    joined: list[str] = []
    for word in arguments:
        if joined[-1:] == ["--classes"] and "," in word and not word.startswith("--"):
            word = f"{joined.pop()}={word}"
        joined.append(word)
    return joined


def _parser(arguments: list[str]) -> argparse.ArgumentParser:
    parser = _Parser(prog="gccs")
    parser.add_argument("--version", action="version", version=_version())
    commands = parser.add_subparsers(dest="command", required=True)
    for name, schema in _SCHEMAS.items():
        usage = f"%(prog)s [options]{_POSITIONALS.get(name, '')}"
        command = commands.add_parser(
            name, help=schema.__doc__, description=schema.__doc__, usage=usage
        )
        if arguments[:1] == [name]:
            add_flags(command, schema, show_all="--help-all" in arguments)
    return parser


def _version() -> str:
    """Read the version from the metadata, since `gccs_plugin.__version__` would import torch."""
    try:
        return version("gccs-plugin")
    except PackageNotFoundError:
        return "a source tree that is not installed"
