"""Hold what `audit` is told about a model's input, and set up the check of that input."""

import operator
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from torch import nn

from gccs_adapters.guard import SelectedOutputs, as_module, preprocessed
from gccs_plugin.arguments.checks import check_choice
from gccs_plugin.preprocessing.normalize import Statistics, normalises_itself
from gccs_plugin.preprocessing.steps import Preprocessing, numbers_text

from .attacks.model import ModelUnderAttack
from .diagnosis.input_check import (
    CHANNEL_ORDER,
    CLASS_ORDER,
    NORMALISATION,
    Alternative,
    InputCheck,
    text_orders,
)

_MOST_SHOWN = 100


@dataclass(frozen=True)
class StatedInput:
    """Holds the arguments of `audit` that describe the input. One that was left out is None."""

    normalize: Statistics | Literal[False] | None
    channel_order: str | None
    classes: list[int] | None

    @classmethod
    def checked(
        cls,
        normalize: Statistics | Literal[False] | None,
        channel_order: str | None,
        classes: Iterable[int] | None,
    ) -> "StatedInput":
        if channel_order is not None:
            check_choice("channel_order", channel_order, ("rgb", "bgr"))
        return cls(normalize, channel_order, None if classes is None else _outputs(classes))

    @property
    def preprocessing(self) -> Preprocessing:
        return replace(Preprocessing.given(self.normalize), bgr=self.channel_order == "bgr")

    def prepared(self, model: nn.Module) -> nn.Module:
        model = preprocessed(model, self.preprocessing)
        return model if self.classes is None else SelectedOutputs(model, self.classes)

    def check(self, model: nn.Module, audited: ModelUnderAttack) -> InputCheck:
        values = {
            NORMALISATION: self.normalize,
            CHANNEL_ORDER: self.channel_order,
            CLASS_ORDER: self.classes,
        }
        labels, is_inside = int(audited.y.max()) + 1, normalises_itself(as_module(model))
        return InputCheck(
            self.preprocessing,
            partial(self._arguments_for, labels, audited.num_classes),
            frozenset(name for name, value in values.items() if value is not None),
            recorded=frozenset({CHANNEL_ORDER} if is_inside else ()),
            normalises_itself=is_inside,
            orders=text_orders(audited.num_classes),
        )

    def _arguments_for(
        self, labels: int, outputs: int, chosen: Alternative, changes: Collection[str]
    ) -> str:
        """Return the arguments of `audit` that state these properties of the chosen input."""
        steps, arguments, now = chosen.preprocessing, [], self.classes or range(outputs)
        if NORMALISATION in changes:
            arguments.append(_normalize_argument(steps))
        if CHANNEL_ORDER in changes:
            arguments.append(f"channel_order={'bgr' if steps.bgr else 'rgb'!r}")
        if chosen.order is not None:
            shown = outputs if outputs <= _MOST_SHOWN else min(labels, _MOST_SHOWN)
            listed = ", ".join(str(now[output]) for output in chosen.order[:shown].tolist())
            arguments.append(f"classes=[{listed}{', …' if shown < labels else ''}]")
        elif CLASS_ORDER in changes:
            arguments.append(f"classes={now!r}".replace("range(0, ", "range("))
        return ", ".join(arguments)


def _normalize_argument(steps: Preprocessing) -> str:
    if steps.statistics is None:
        return "normalize=False"
    return "normalize=([{}], [{}])".format(*(numbers_text(one, ", ") for one in steps.statistics))


def _outputs(classes: Iterable[int]) -> list[int]:
    try:
        outputs = list(map(operator.index, classes))
    except TypeError:
        outputs = []
    if len(outputs) < 2 or min(outputs) < 0 or len(set(outputs)) < len(outputs):
        raise ValueError(
            "classes must list two or more different outputs of the model, by their indices: one "
            "for each label."
        )
    return outputs
