"""Telling splits and numbered classes by their names."""

import re
from collections.abc import Iterable

TRAIN, TEST, VALIDATION, UNLABELLED = "train", "test", "validation", "unlabelled"
_WORDS = {
    TRAIN: "train|training|trn|trainval",
    TEST: "test|testing|tst",
    VALIDATION: "val|valid|validation|dev|eval|evaluation|holdout|heldout",
    UNLABELLED: "pred|predict|predictions?|inference|unlabell?ed|unknown|submission",
}
_SPLIT_WORDS = "(data|k|cv|strat)?(split|fold|partition|subset|usage)(s|id)?"


def words_of(name: str) -> list[str]:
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
    return re.fullmatch(r"(?i)(cv)?[ _-]?(fold|split|shard|batch)[ _-]?\d+", name) is not None


def is_number(name: str) -> bool:
    return re.fullmatch(r"-?[0-9]{1,18}", name) is not None


def comparable_labels(class_names: Iterable[str], other_names: Iterable[str]) -> bool:
    """Return whether two data sets label their images in the same way.

    A subset of numbers is no evidence of that, since any scheme of labels starts with 0 and 1.
    """
    fewer, more = sorted((set(class_names), set(other_names)), key=len)
    return fewer == more or (fewer <= more and not all(map(is_number, fewer)))
