"""How a command ends: what it prints, and failing without losing what it has found."""

import os
import sys


class Failure(Exception):
    """Ends a command with an exit status and a reason, after `text`, its results, is printed."""

    def __init__(self, text: str, reason: str, status: int) -> None:
        super().__init__(reason)
        self.text, self.status = text, status


def show(text: str) -> None:
    """Print text in a form that stdout can encode, and tolerate a closed pipe."""
    encoding = sys.stdout.encoding or "utf-8"
    if not "∞".encode(encoding, "ignore"):  # A budget must not read "L? 2/255".
        text = text.replace("∞", "inf")
    try:
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except BrokenPipeError:  # This happens under `| head`, and any later write would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
