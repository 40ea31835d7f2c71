"""Classes by name: norms, attacks and the parts of a defense."""

import inspect
from collections.abc import Iterator
from typing import Generic, TypeVar

from .checks import check_choice

T = TypeVar("T")
Class = TypeVar("Class", bound=type)


class Registry(Generic[T]):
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

    def __contains__(self, name: object) -> bool:
        return name in self.classes
