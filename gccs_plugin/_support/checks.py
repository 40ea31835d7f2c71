"""Checks of what callers pass, and classes that are looked up by name."""

import inspect
import math
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Generic, TypeVar

import torch
from torch import Tensor


class HeadError(ValueError):
    """Reports that a network's last layer was not found, so that a command can add advice."""

    def __init__(self, message: str, candidates: str = "") -> None:
        super().__init__(message)
        self.candidates = candidates


def check_number(name: str, value: object, *, allow_zero: bool = False) -> float:
    """Return `value` as a float if it is finite and positive (or zero, where allowed)."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and (number > 0 or (allow_zero and number == 0)):
            return number
    bound = "zero or more" if allow_zero else "above zero"
    raise ValueError(f"{name} must be a finite number, {bound}; got {value!r}.")


def check_count(name: str, value: object, minimum: int = 1) -> int:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number, at least {minimum}; got {value!r}.")
    return int(value)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"Unknown {name} {value!r}. {suggest(str(value), choices)}")


def suggest(value: str, choices: Collection[str]) -> str:
    """List the choices, or the nearest few when there are too many to read."""
    if len(choices) <= 16:
        return f"Choose from: {', '.join(choices)}."
    return f"The nearest are: {', '.join(get_close_matches(value, choices, n=5, cutoff=0))}."


def check_class_indices(labels: Tensor, num_classes: int, name: str = "Labels") -> None:
    if labels.is_floating_point() or labels.dtype == torch.bool:
        raise ValueError(f"{name} must be integer class indices; got {labels.dtype}.")
    labels = labels.long()
    outside = labels[(labels < 0) | (labels >= num_classes)]
    if len(outside):
        raise ValueError(
            f"{name} must be class indices from 0 to {num_classes - 1}, because the model has "
            f"{num_classes} outputs; got {int(outside[0])}."
        )


def describe(value: object) -> str:
    """Name what arrived, for an error message."""
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"


T = TypeVar("T")
Class = TypeVar("Class", bound=type)


class Registry(Generic[T]):
    """Holds the classes of one kind, such as norms or defenses, by their names."""

    def __init__(self, kind: str, *required: str) -> None:
        """Start a registry whose classes need a `name` and the `required` attributes."""
        self.kind, self._required = kind, ("name", *required)
        self.classes: dict[str, type[T]] = {}

    def add(self, new: Class) -> Class:
        """Register a class, as a decorator. An incomplete class is refused where it is defined."""
        missing = [name for name in self._required if not hasattr(new, name)]
        if inspect.isabstract(new):
            missing += sorted(vars(new)["__abstractmethods__"])
        if missing:
            raise TypeError(f"The {self.kind} {new.__name__} lacks {', '.join(missing)}.")
        name = vars(new).get("name")
        if name is None or name in self.classes:
            raise TypeError(f"The {self.kind} {new.__name__} needs a name of its own.")
        self.classes[name] = new
        return new

    def __getitem__(self, name: str) -> type[T]:
        check_choice(self.kind, name, list(self.classes))
        return self.classes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.classes)
