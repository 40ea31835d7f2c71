"""One call that a model makes to torch, as a function mode or a dispatch mode sees it."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor


@cache
def plain_name(written: str) -> str:
    """Return the name that a function, its method, operator, overloads and in-place form share."""
    return written.partition(".")[0].strip("_")


class Call:
    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]):
        self.function, self.args, self.kwargs = function, args, kwargs
        self._written = getattr(function, "__name__", "").partition(".")[0]  # As in relu.default.
        if self._written == "__get__":
            self._written = getattr(function, "__self__").__name__  # noqa: B009
        self.name = plain_name(self._written)

    @property
    def input(self) -> Any:
        return self.argument(0, "input")

    @property
    def is_differentiated(self) -> bool:
        x = self.input
        return isinstance(x, Tensor) and x.requires_grad and torch.is_grad_enabled()

    @property
    def is_in_place(self) -> bool:
        return self._written == f"{self.name}_"

    def argument(self, position: int, keyword: str) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword)

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def run_on(self, other_input: Tensor) -> Any:
        if self.args:
            return self.function(other_input, *self.args[1:], **self.kwargs)
        return self.function(**self.kwargs | {"input": other_input})
