"""Telling which split the name of a folder, a file, a column or an array means."""

import re
from typing import TypeVar

from .dataset import TEST, TRAIN, VALIDATION

T = TypeVar("T")

UNLABELLED = "unlabelled"
_WORDS = {
    TRAIN: "train|training|trn|trainval",
    TEST: "test|testing|tst",
    VALIDATION: "val|valid|validation|dev|eval|evaluation|holdout|heldout",
    UNLABELLED: "pred|predict|predictions?|inference|unlabell?ed|unknown|submission",
}
_SPLIT_WORDS = "(data|k|cv|strat)?(split|fold|partition|subset|usage)(s|id)?"


def words_of(name: str) -> list[str]:
    """Split a name in snake case or camel case into its lower-case words."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_kind(name: str) -> str | None:
    """Return the split that a name such as `seg_test`, `ValidationSet` or `train2017` means."""
    kinds = [
        kind
        for kind, pattern in _WORDS.items()
        if any(re.fullmatch(f"({pattern})(set|data|images|imgs)?", word) for word in words_of(name))
    ]
    return kinds[0] if len(kinds) == 1 else None


def names_a_split(name: str) -> bool:
    """Return whether a column or an array of this name says which split each image is in."""
    letters = "".join(words_of(name))
    kinds = "|".join(_WORDS[kind] for kind in (TRAIN, TEST, VALIDATION))
    flag = f"(is|in)?({kinds})+(set|data|images?|imgs?|mask|flag|idx|index|indices|ids)?"
    if re.fullmatch(f"set|cv|{flag}", letters):
        return True
    return any(re.fullmatch(_SPLIT_WORDS, word) for word in words_of(name))


def is_fold(name: str) -> bool:
    """Return whether a name such as `fold_3` or `shard2` means a numbered part of the data."""
    return re.fullmatch(r"(?i)(cv)?[ _-]?(fold|split|shard|batch)[ _-]?\d+", name) is not None


def used_splits(found: dict[str | None, T]) -> dict[str | None, T]:
    """Keep the splits that a command uses. Validation images are the test set if it has no other.

    The keys are the kinds of split, and None stands for images that are in no split.
    """
    test = found.get(TEST) or found.get(VALIDATION)
    wanted = {None: found.get(None), TRAIN: found.get(TRAIN), TEST: test}
    return {kind: split for kind, split in wanted.items() if split}
