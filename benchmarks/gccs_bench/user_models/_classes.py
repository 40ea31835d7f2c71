"""Which of a model's outputs each class of a data set is."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor, nn

from ..data import is_number
from ._published import ClassNames, imagenet_names

_IMAGENET_CLASSES = 1000
_SHOWN = 20


def match_classes(
    classes: Sequence[str],
    outputs: int,
    names: ClassNames | None,
    given: Sequence[str] | None,
    source: str,
) -> tuple[list[int], str]:
    """An output for each of the data's `classes`, and how they were found.

    `names` are the model's own, and `given` is the user's order, which beats them.
    """
    if given is not None:
        if len(given) != outputs:
            raise ValueError(f"--classes has {len(given)} names; {source} has {outputs} outputs.")
        found = _by_name(classes, [[name] for name in given])
        return _whole(found, classes, "--classes has no single name like"), "as given"

    numbers = [int(name) for name in classes] if all(map(is_number, classes)) else None
    plain = [[str(index)] for index in range(outputs)]
    if names is not None and len(names) == outputs and names != plain:
        found = _by_name(classes, names)
        # Labels that are only numbers name no class, so they cannot disagree with names.
        named_by_numbers = all(is_number(own[0]) for own in names)
        if None not in found or not numbers or (named_by_numbers and numbers != [*range(outputs)]):
            if None in found and outputs == _IMAGENET_CLASSES and "tench" in names[0]:
                found = _by_name(classes, imagenet_names())
            trained = f"{source} was trained on the classes {[own[0] for own in names[:12]]}"
            return _whole(found, classes, f"{trained}, and no single one is"), "by name"

    if len(classes) == outputs:
        return list(range(outputs)), "by number" if numbers else "in the data's order"
    if (
        numbers
        and len(set(numbers)) == len(numbers)
        and 0 <= min(numbers) <= max(numbers) < outputs
    ):
        return numbers, "by number"
    if outputs == _IMAGENET_CLASSES and None not in (found := _by_name(classes, imagenet_names())):
        return _whole(found, classes, ""), "by ImageNet's names"
    raise ValueError(
        f"{source} has {outputs} outputs; the data has {len(classes)} classes, such as "
        f"{list(classes[:5])}. Give the model's class order with --classes."
    )


def mapping_notes(classes: Sequence[str], indices: Sequence[int], how: str) -> list[str]:
    pairs = [f"{name} → {index}" for name, index in zip(classes, indices, strict=True)]
    more = f", and {len(pairs) - _SHOWN} more" if len(pairs) > _SHOWN else ""
    return [f"Classes, {how}: {', '.join(pairs[:_SHOWN])}{more}."]


def _by_name(classes: Sequence[str], names: ClassNames) -> list[int | None]:
    """An exact name beats a loose one, which ignores case and punctuation."""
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
    if None in found:
        unmatched = classes[found.index(None)]
        raise ValueError(f"{complaint} {unmatched!r}. Give the model's class order with --classes.")
    if len(set(found)) < len(found):
        twins = [name for name, at in zip(classes, found, strict=True) if found.count(at) > 1]
        raise ValueError(f"The classes {twins[:4]} mean the same output. Merge them.")
    return [index for index in found if index is not None]


class Reordered(nn.Module):
    """A model whose outputs follow a data set's order of the classes."""

    def __init__(self, model: nn.Module, indices: list[int]) -> None:
        super().__init__()
        self.model, self.indices = model, indices

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)[:, self.indices]
