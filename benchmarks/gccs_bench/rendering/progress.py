"""Progress bars and notes, on stderr. They are silent unless the command line turns them on."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Self, TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from .tables import wrapped

T = TypeVar("T")

_LOG_SECONDS = 20
_BRIEF_SECONDS = 5  # A stage that is expected to take less is not worth a line in a log.


@dataclass
class _Display:
    progress: Progress
    logged: float  # The time of the last line about progress.
    meters: list["Meter"] = field(default_factory=list)  # The running ones, outermost first.

    def log_time_left(self) -> None:
        """Write a line now and then, if stderr is not a terminal and so shows no bars."""
        now = time.monotonic()
        if not self.progress.disable or now - self.logged < _LOG_SECONDS:
            return
        texts = [
            f"{meter.text} ({meter.done / meter.total:.0%} done)"
            for meter in self.meters
            if meter.done < meter.total and now - meter.began + meter.seconds_left >= _BRIEF_SECONDS
        ]
        if texts:
            self.logged = now
            self.progress.console.print("; ".join(texts) + ".")


_display: ContextVar[_Display | None] = ContextVar("display", default=None)
_collected: ContextVar[list[str] | None] = ContextVar("collected", default=None)
_ticks = 0


def tick(*_ignored: object) -> None:
    """Record that this process is making progress. It can also serve as a model's hook."""
    global _ticks
    _ticks += 1
    if display := _display.get():
        display.log_time_left()


def ticks() -> int:
    return _ticks


def ticking(items: Iterable[T]) -> Iterator[T]:
    """Yield the items and record progress, so that a long loop is not taken for a hang."""
    for item in items:
        tick()
        yield item


@contextmanager
def showing_progress() -> Iterator[None]:
    """Turn on the progress bars and the notes inside the block."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    progress = Progress(
        console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    )
    with progress:
        token = _display.set(_Display(progress, time.monotonic()))
        try:
            yield
        finally:
            _display.reset(token)


def track(items: Sequence[T], description: str) -> Iterator[T]:
    """Yield the items under a `Meter`, which counts each as the same amount of work."""
    with Meter(description, len(items)) as meter:
        for item in items:
            yield item
            meter.advance(1)


def note(message: str) -> None:
    """Write a line that stays on the screen. It is wrapped only where the width is known."""
    if (collected := _collected.get()) is not None:
        collected.append(message)
    elif display := _display.get():
        console = display.progress.console
        if console.is_terminal or "COLUMNS" in os.environ:
            message = wrapped(message, "  ", split_words=False, width=console.width)
        console.print(message)


def collect_notes() -> list[str]:
    """In a forked process, send later notes to the returned list, for the parent to print.

    The process draws no bars, since it shares the parent's screen. It still logs its time left.
    """
    display = _display.get()
    is_log = display is not None and display.progress.disable
    _display.set(replace(display, meters=[]) if display and is_log else None)
    _collected.set(notes := list[str]())
    return notes


class Meter:
    """Shows the time left in work of a known size, as a bar in a terminal or as lines in a log."""

    def __init__(self, description: str, total: float) -> None:
        self.description, self.total = description, total
        self.done = self.skipped = 0.0
        self.began = self.advanced = time.monotonic()
        self.display = _display.get() if total else None

    def __enter__(self) -> Self:
        if self.display:
            self.display.meters.append(self)
            self.task = self.display.progress.add_task(escape(self.description), total=self.total)
        return self

    def __exit__(self, *_: object) -> None:
        if self.display:
            self.display.meters.remove(self)
            self.display.progress.remove_task(self.task)

    @property
    def seconds_left(self) -> int:
        """Return the expected time left, or 0 if no work has been timed or the end is overdue."""
        timed, left = self.done - self.skipped, self.total - self.done
        if not timed:
            return 0
        expected_end = self.advanced + (self.advanced - self.began) * left / timed
        return max(0, round(expected_end - time.monotonic()))

    @property
    def text(self) -> str:
        """Return the description, with the time left once some work has been timed."""
        if not (seconds := self.seconds_left):
            return self.description
        return f"{self.description}, about {timedelta(seconds=seconds)} left"

    def advance(self, amount: float, *, is_skipped: bool = False) -> None:
        """Count work as done. Work that an earlier run did is skipped, and so is not timed."""
        self.done, self.skipped = self.done + amount, self.skipped + (amount if is_skipped else 0)
        self.advanced = time.monotonic()
        if self.display and not self.display.progress.disable:
            self.display.progress.update(
                self.task, completed=self.done, description=escape(self.text)
            )
        tick()
