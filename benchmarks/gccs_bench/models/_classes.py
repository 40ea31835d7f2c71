"""Match each class of a data set to one of a model's outputs."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import torch
from torch import Tensor

from ..data import is_number
from ._published import IMAGENET_CLASSES, ClassNames, imagenet_names

_SHOWN = 20


class Matching(StrEnum):
    """Says how the classes were matched to the outputs."""

    GIVEN = "as given"
    NAME = "by name"
    IMAGENET = "by ImageNet's names"
    NUMBER = "by number"
    ORDER = "in the data's order"


@dataclass(frozen=True)
class ClassMapping:
    """Holds the output of each class.

    If `is_masked`, the model keeps only these outputs, in the order of the classes.
    """

    classes: Sequence[str]
    indices: list[int]
    outputs: int
    matching: Matching
    is_masked: bool = False

    @property
    def is_by_name(self) -> bool:
        return self.matching in (Matching.NAME, Matching.IMAGENET)

    @property
    def labels(self) -> list[int]:
        """Return each class's label in the audit."""
        return list(range(len(self.classes))) if self.is_masked else self.indices

    def other_orders(self) -> list[Tensor]:
        """Return the relabellings that would result if other code had sorted the class names."""
        if len(self.classes) != self.outputs:
            return []
        orders: list[Tensor] = []
        for key in (str, str.casefold, _padded):
            places = {name: index for index, name in enumerate(sorted(self.classes, key=key))}
            label_of = dict(zip(self.indices, self.labels, strict=True))
            order = torch.empty(self.outputs, dtype=torch.long)
            order[self.labels] = torch.tensor([label_of[places[name]] for name in self.classes])
            if not any(map(order.equal, [torch.arange(self.outputs), *orders])):
                orders.append(order)
        return orders

    def reordered(self, order: Tensor) -> "ClassMapping":
        """Return the mapping in which each label `i` has become `order[i]`."""
        moved = order[self.labels].tolist()
        return replace(
            self, indices=[self.indices[label] for label in moved] if self.is_masked else moved
        )

    def pairs(self) -> str:
        pairs = [
            f"{name} → {output}" for name, output in zip(self.classes, self.indices, strict=True)
        ]
        more = f", and {len(pairs) - _SHOWN} more" if len(pairs) > _SHOWN else ""
        return ", ".join(pairs[:_SHOWN]) + more

    def __str__(self) -> str:
        is_obvious = list(self.classes) == list(map(str, self.indices))
        pairs = "each is the output of its number" if is_obvious else self.pairs()
        text = f"Classes, {self.matching}: {pairs}."
        if others := self.outputs - len(self.classes):
            fate = "are masked" if self.is_masked else "count as errors; see --mask-other-classes"
            text += f" The other {others:,} outputs {fate}."
        return text


def _padded(name: str) -> str:
    """Return a sort key under which the numbers within names are in numerical order."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def match_classes(
    classes: Sequence[str],
    outputs: int,
    names: ClassNames | None,
    given: Sequence[str] | None,
    source: str,
) -> tuple[list[int], Matching]:
    """Return an output for each of the data's `classes`, and how they were matched.

    `names` are the model's own, and `given` is the user's order, which beats them.
    """
    if given is not None:
        if len(given) != outputs:
            raise ValueError(f"--classes has {len(given)} names; {source} has {outputs} outputs.")
        found = _by_name(classes, [[name] for name in given])
        return _whole(found, classes, "--classes has no single name like"), Matching.GIVEN

    numbers = [int(name) for name in classes] if all(map(is_number, classes)) else None
    plain = [[str(index)] for index in range(outputs)]
    if names is not None and len(names) == outputs and names != plain:
        found = _by_name(classes, names)
        # Labels that are only numbers name no class, so they cannot disagree with names.
        named_by_numbers = all(is_number(own[0]) for own in names)
        if None not in found or not numbers or (named_by_numbers and numbers != [*range(outputs)]):
            if None in found and outputs == IMAGENET_CLASSES and "tench" in names[0]:
                found = _by_name(classes, imagenet_names())
            trained = f"{source} was trained on the classes {[own[0] for own in names[:12]]}"
            return _whole(found, classes, f"{trained}, and no single one is"), Matching.NAME

    if len(classes) == outputs:
        return list(range(outputs)), Matching.NUMBER if numbers else Matching.ORDER
    if (
        numbers
        and len(set(numbers)) == len(numbers)
        and 0 <= min(numbers) <= max(numbers) < outputs
    ):
        return numbers, Matching.NUMBER
    if outputs == IMAGENET_CLASSES and None not in (found := _by_name(classes, imagenet_names())):
        return _whole(found, classes, ""), Matching.IMAGENET
    raise ValueError(
        f"{source} has {outputs} outputs; the data has {len(classes)} classes, such as "
        f"{list(classes[:5])}. Give the model's class order with --classes."
    )


def _by_name(classes: Sequence[str], names: ClassNames) -> list[int | None]:
    """Return each class's output, or None.

    An exact name beats one that differs in case or punctuation.
    """
    exact, loose = defaultdict(set), defaultdict(set)
    for index, aliases in enumerate(names):
        exact[unicodedata.normalize("NFC", aliases[0])].add(index)
        for alias in aliases:
            loose[_loose(alias)].add(index)
    matches = (exact[name] or loose[_loose(name)] for name in classes)
    return [min(found) if len(found) == 1 else None for found in matches]


def _loose(name: str) -> str:
    if is_number(name):
        return str(int(name))
    return re.sub(r"[\s_/-]+", " ", unicodedata.normalize("NFC", name)).strip().casefold()


def _whole(found: list[int | None], classes: Sequence[str], complaint: str) -> list[int]:
    """Return the outputs, or raise if a class has none or shares one."""
    if None in found:
        unmatched = classes[found.index(None)]
        raise ValueError(f"{complaint} {unmatched!r}. Give the model's class order with --classes.")
    if len(set(found)) < len(found):
        duplicates = [
            name for name, output in zip(classes, found, strict=True) if found.count(output) > 1
        ]
        raise ValueError(f"The classes {duplicates[:4]} mean the same output. Merge them.")
    return [index for index in found if index is not None]
