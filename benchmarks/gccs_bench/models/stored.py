"""Read the normalisation and class names that a checkpoint stores beside its weights."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np
from torch import Tensor

from gccs_plugin._support.preprocessing import Numbers, Preprocessing, checked_statistics

# This matches `mean`, `normalizer.new_mean` and `pixel_std`, but not batch norm's `running_mean`.
_STATISTIC = re.compile(
    r"((?:.*\.)?(?:(?:new|pixel|image|img|input|data|dataset|norm|normalize)_)?)(means?|mu|stds?|sigma)",
    re.IGNORECASE,
)
# Each output has a list of the names that it goes by.
ClassNames = list[list[str]]
CLASS_KEYS = (
    *("class_to_idx", "label2id", "idx_to_class", "id2label", "class_names", "classes"),
    *("label_names", "label_descriptions"),
)


def statistics_in(values: Mapping[str, object]) -> dict[tuple[str, str], tuple[Numbers, Numbers]]:
    """Return each mean and std of one or three channels, under the pair of their keys."""
    owners: dict[str, dict[bool, tuple[str, Numbers]]] = {}
    for key, value in values.items():
        if (named := _STATISTIC.fullmatch(key)) and len(numbers := _numbers(value)) in (1, 3):
            owners.setdefault(named[1], {})[named[2].lower().startswith("m")] = key, numbers
    pairs = ((owner[True], owner[False]) for owner in owners.values() if len(owner) == 2)
    return {(mean[0], std[0]): (mean[1], std[1]) for mean, std in pairs}


def stored_preprocessing(found: list[tuple[Numbers, Numbers]], path: Path) -> Preprocessing | None:
    """Return the normalisation for the stored means and stds, which must all agree."""
    if not found:
        return None
    if len(set(found)) > 1:
        raise ValueError(f"{path} stores several different means and stds. Pass --mean and --std.")
    mean, std = found[0]
    if max(mean) > 1:  # They are for pixels from 0 to 255.
        mean, std = (tuple(value / 255 for value in part) for part in (mean, std))
    return Preprocessing(checked_statistics((mean, std)), source=f"stored in {path.name}")


def chained(
    first: tuple[Numbers, Numbers], second: tuple[Numbers, Numbers] | None
) -> tuple[Numbers, Numbers]:
    """Return the mean and std of one normalisation that does the work of two in a row."""
    (mean, std), (next_mean, next_std) = np.array(first), np.array(second or ((0,), (1,)))
    return tuple((mean + std * next_mean).tolist()), tuple((std * next_std).tolist())


def stored_class_names(settings: Collection[Mapping[str, object]]) -> Iterator[ClassNames]:
    """Yield each list of class names in a file's settings, in the order of the outputs."""
    for value in (section[key] for key in CLASS_KEYS for section in settings if key in section):
        if isinstance(value, Mapping):
            is_by_name = all(isinstance(index, int) for index in value.values())
            by_index = {
                str(entry if is_by_name else key): key if is_by_name else entry
                for key, entry in value.items()
            }
            value = [by_index.get(str(index)) for index in range(len(by_index))]
        if isinstance(value, list | tuple) and all(isinstance(name, str | int) for name in value):
            yield [[str(name)] for name in value]


def _numbers(value: object) -> Numbers:
    if isinstance(value, Tensor):
        value = value.flatten().tolist() if value.numel() <= 3 and not value.is_meta else []
    values = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(number, float | int) for number in values):
        return ()
    return tuple(float(f"{number:.6g}") for number in values)
