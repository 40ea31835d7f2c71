"""Progress bars and notes, on stderr. Silent unless the command line turns them on."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

T = TypeVar("T")

_display: ContextVar[Progress | None] = ContextVar("display", default=None)


@contextmanager
def showing_progress() -> Iterator[None]:
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    progress = Progress(
        console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    )
    with progress:
        token = _display.set(progress)
        try:
            yield
        finally:
            _display.reset(token)


def track(items: Sequence[T], description: str) -> Iterator[T]:
    progress = _display.get()
    if progress is None:
        yield from items
        return
    task = progress.add_task(escape(description), total=len(items))
    try:
        for item in items:
            yield item
            progress.advance(task)
    finally:
        progress.remove_task(task)


def note(message: str) -> None:
    """A line that stays, and is all that a log file sees."""
    if progress := _display.get():
        progress.console.print(message)
