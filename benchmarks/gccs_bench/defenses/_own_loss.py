"""A user's loss, named as `module:function`."""

import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from gccs_plugin.arguments.checks import check_choice

from ..experiment import import_object, source_digest
from ._kinds import Context, Loss, Setting, WholeLoss

_OFFERED = ("eps", "norm")  # A function that names these gets the table's values.


@dataclass(frozen=True, kw_only=True)
class OwnLoss(WholeLoss):
    """A function from (model, x, y) to a loss. Its options are its keywords."""

    reference: str
    keywords: Mapping[str, Any] = field(default_factory=dict, hash=False)
    tuned: str | None = None  # The keyword that is its setting.
    grid: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if not callable(import_object(self.reference)):
            raise ValueError(f"{self.reference} must be a function from (model, x, y) to a loss.")
        vars(self).update(name=self.reference, title=self.reference)
        if self.tuned:
            vars(self)["setting"] = Setting(self.tuned, self.grid, self._start)

    def configured(
        self, keywords: Mapping[str, Any], tuned: str | None, grid: Sequence[float] | None
    ) -> "OwnLoss":
        """Return the loss with these keywords, and refuse now what a call would refuse later."""
        named = self._parameters
        if (tuned is None) != (grid is None):
            example = next((name for name in named if name not in _OFFERED), "lam")
            raise ValueError(
                f"To tune {self.name}, give both the keyword and its values, as in "
                f'setting = "{tuned or example}" and grid = {list(grid or (0.01, 0.1, 1, 10))}.'
            )
        tuned = tuned and tuned.replace("-", "_")
        if tuned in keywords:
            raise ValueError(f"{tuned} of {self.name} is both given and tuned. Leave one out.")
        passed = [*keywords, *filter(None, [tuned])]
        kinds = {parameter.kind for parameter in self._signature.parameters.values()}
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            for key in passed:
                if not named:
                    raise ValueError(f"{self.name} takes no keywords; got {key!r}.")
                check_choice(f"keyword of {self.name}", key, list(named))
        try:
            self._signature.bind("model", "x", "y", **dict.fromkeys([*self.offered, *passed]))
        except TypeError as error:
            raise ValueError(
                f"{self.name} must be a function from (model, x, y) to a loss, whose other "
                f"arguments are eps, norm, or have a default or an option ({error})."
            ) from error
        try:
            stored = json.loads(json.dumps(keywords, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"The options of {self.name} are recorded, so they must be numbers, texts or lists "
                f"({error})."
            ) from error
        return replace(self, keywords=stored, tuned=tuned, grid=tuple(grid or ()))

    @property
    def value(self) -> float:
        """The value of the tuned keyword. Until it is tuned, that is the function's own default."""
        if self.given is None and self._default is not None:
            return self._default
        value = super().value
        return next(
            (choice for choice in self.grid if choice == value), value
        )  # A count stays an int.

    @property
    def source(self) -> str | None:
        """The digest of its source files, with the names of the table's arguments that it takes."""
        digest = source_digest(self.reference)
        return digest and "-".join([digest, *self.offered])

    def loss(self, context: Context) -> Loss:
        threat = {"eps": context.eps, "norm": context.norm.name}
        keywords = {name: threat[name] for name in self.offered} | dict(self.keywords)
        if self.tuned:
            keywords[self.tuned] = self.value
        return partial(import_object(self.reference), **keywords)

    @property
    def _signature(self) -> inspect.Signature:
        function = import_object(self.reference)
        return inspect.signature(getattr(function, "forward", function))

    @property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        """The named parameters that follow the model, the images and the labels."""
        others = list(self._signature.parameters.values())[3:]
        kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
        return {parameter.name: parameter for parameter in others if parameter.kind in kinds}

    @property
    def offered(self) -> list[str]:
        """Those of `eps` and `norm` that the function names, and therefore gets."""
        return [name for name in _OFFERED if name in self._parameters]

    @property
    def _default(self) -> float | None:
        default = getattr(self._parameters.get(self.tuned or ""), "default", None)
        return default if isinstance(default, int | float) else None

    @property
    def _start(self) -> float:
        """The value of the grid from which tuning starts."""
        return next(
            (choice for choice in self.grid if choice == self._default), sorted(self.grid)[1]
        )
