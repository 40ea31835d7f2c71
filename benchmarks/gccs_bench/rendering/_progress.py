"""Progress bars and notes, on stderr. Silent unless the command line turns them on."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Self, TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from ._text import wrapped

T = TypeVar("T")

_display: ContextVar[Progress | None] = ContextVar("display", default=None)
_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)
_ticks = 0
_LOG_SECONDS = 20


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
    """A line that stays, and is all that a log file sees. It wraps only where there is a width."""
    if (collected := _collected.get()) is not None:
        collected.append(message)
    elif progress := _display.get():
        console = progress.console
        if console.is_terminal or "COLUMNS" in os.environ:
            message = wrapped(message, "  ", split_words=False, width=console.width)
        console.print(message)


def collect_notes() -> list[str]:
    """From now on, notes go to this list and no bar is drawn. A forked process shares no screen."""
    _display.set(None)
    _collected.set(notes := list[str]())
    return notes


class Meter:
    """Work of a known size: a bar in a terminal, and a line now and then in a log."""

    def __init__(self, description: str, total: float) -> None:
        self.description, self.total = description, total
        self.done = self.skipped = 0.0
        self.began = self.logged = time.monotonic()
        self.progress = _display.get() if total else None

    def __enter__(self) -> Self:
        if self.progress:
            self.task = self.progress.add_task(escape(self.description), total=self.total)
        return self

    def __exit__(self, *_: object) -> None:
        if self.progress:
            self.progress.remove_task(self.task)

    def advance(self, amount: float, is_skipped: bool = False) -> None:
        """Work that an earlier run did says nothing about the speed."""
        tick()
        self.done, self.skipped = self.done + amount, self.skipped + (amount if is_skipped else 0)
        if not self.progress or self.done <= self.skipped:
            return
        now, left = time.monotonic(), max(0.0, self.total - self.done)
        seconds = round((now - self.began) * left / (self.done - self.skipped))
        text = f"{self.description}, about {timedelta(seconds=seconds)} left"
        self.progress.update(self.task, completed=self.done, description=escape(text))
        if self.progress.disable and seconds and now - self.logged >= _LOG_SECONDS:
            self.logged = now
            note(f"{text} ({self.done / self.total:.0%} done).")
