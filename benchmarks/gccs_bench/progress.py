"""Progress bars and notes, on stderr. Silent unless the command line turns them on."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

T = TypeVar("T")

_display: ContextVar[Progress | None] = ContextVar("display", default=None)
_ticks = 0


def tick(*_ignored: object) -> None:
    """A sign that this process is getting on. It also serves as a model's hook."""
    global _ticks
    _ticks += 1


def ticks() -> int:
    return _ticks


def ticking(items: Iterable[T]) -> Iterator[T]:
    for item in items:
        tick()
        yield item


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
        yield from ticking(items)
        return
    task = progress.add_task(escape(description), total=len(items))
    try:
        for item in ticking(items):
            yield item
            progress.advance(task)
    finally:
        progress.remove_task(task)


def note(message: str) -> None:
    """A line that stays, and is all that a log file sees."""
    if progress := _display.get():
        progress.console.print(message)
