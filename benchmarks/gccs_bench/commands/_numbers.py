"""Numbers and lists on the command line. docs/data.md states the limits."""

import argparse
import math
import re

MAX_COUNT = 10**9
MAX_REPEATS = 100_000  # Of epochs and of an attack's steps.
MAX_LISTED = 1000
_MAX_SEED = 2**63 - 1


def number(text: str) -> float:
    """Zero or more, as a decimal or a fraction."""
    above, slash, below = text.partition("/")
    try:
        value = float(above) / (float(below) if slash else 1)
    except (ValueError, ZeroDivisionError):
        value = -1
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a number such as 0.03 or 8/255")
    return value


def whole(text: str, least: int = 0, most: int = MAX_COUNT) -> int:
    if not re.fullmatch(r"\d{1,100}", text.strip()):
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a whole number")
    if int(text) < least:
        raise argparse.ArgumentTypeError(f"must be at least {least}")
    if int(text) > most:
        raise argparse.ArgumentTypeError(f"{text} is past the limit of {most:,}")
    return int(text)


def count(text: str) -> int:
    return whole(text, 1)


def repeats(text: str) -> int:
    return whole(text, 1, MAX_REPEATS)


def seed(text: str) -> int:
    return whole(text, 0, _MAX_SEED)


def seeds(text: str) -> list[int]:
    if "," in text and names(text):
        return list(dict.fromkeys(map(seed, _listed(text))))
    if whole(text, most=MAX_LISTED) == 0:
        raise argparse.ArgumentTypeError("a lone number counts the seeds; for seed 0 write 1 or 0,")
    return list(range(int(text)))


def names(text: str) -> list[str]:
    return list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))


def numbers(text: str) -> list[float]:
    return list(dict.fromkeys(map(number, _listed(text) or [text])))


def size(text: str) -> tuple[int, int]:
    height, _, width = text.lower().partition("x")
    return count(height), count(width or height)


def _listed(text: str) -> list[str]:
    if len(items := names(text)) > MAX_LISTED:
        raise argparse.ArgumentTypeError(f"the list is past the limit of {MAX_LISTED:,} values")
    return items
