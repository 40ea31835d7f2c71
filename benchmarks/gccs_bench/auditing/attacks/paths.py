"""Stand-ins for the paths that a model does not take on an image, but could.

Early exits, cascades and routers choose a path by the input. The gradient of the chosen path is
true, and blind to the others. A stand-in forces the choices, so that its outputs and gradient are
those of another path. A vote has no useful gradient at all, so there the stand-ins are its members.
They only guide the attack; the model judges every point.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gccs_plugin.threat_models.margins import margins
from gccs_plugin.torch_guards.gradients import gradient_of

from .calls import Call
from .shortcuts import Network
from .unusual_use import may_fail

_MOST_PATHS = 24
_MOST_OPTIONS = 64  # Among more, a selection is pooling or attention, and no router.
_STEERING = 2  # Being wrong on a path comes first, and then getting the model to take it.
_COMPARISONS = {"gt": 1, "ge": 1, "greater": 1, "greater_equal": 1}
_COMPARISONS |= {"lt": -1, "le": -1, "less": -1, "less_equal": -1}
_SELECTIONS = {"argmax": 1, "max": 1, "topk": 1, "argmin": -1, "min": -1}

Outcome = bool | int  # Of a comparison, or the option that a selection takes.


@dataclass(frozen=True)
class _Choice:
    scores: Tensor | None  # Of a selection, with the options last.
    shape: torch.Size  # Of its outcomes.


class _Choices(TorchFunctionMode):
    """Numbers the choices of one forward pass, and gives the listed ones their outcomes."""

    def __init__(self, outcomes: dict[int, Outcome]) -> None:
        super().__init__()
        self.outcomes, self.made = outcomes, list[_Choice]()
        self.shortfalls: list[Tensor] = []  # By how much the model would have chosen otherwise.

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call = Call(func, args, kwargs or {})
        x, result = call.input, call.run()
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.numel()):
            return result
        if call.name == "item":
            return _Number(x, self)
        if call.name in _COMPARISONS and x.numel() == x.shape[:1].numel():
            return self._compared(call, result)
        if call.name in _SELECTIONS:
            return self._selected(call, result)
        return result

    def _next(self, scores: Tensor | None, shape: torch.Size) -> Outcome | None:
        self.made.append(_Choice(scores, shape))
        return self.outcomes.get(len(self.made) - 1)

    def _compared(self, call: Call, result: Tensor) -> Tensor:
        lead = _COMPARISONS[call.name] * (call.input - call.argument(1, "other"))
        outcome = self.decide(lead)
        return result if outcome is None else torch.full_like(result, outcome)

    def decide(self, lead: Tensor) -> bool | None:
        """The outcome to force on a comparison that holds where `lead` is above zero."""
        if (outcome := self._next(None, lead.shape)) is None:
            return None
        self.shortfalls.append((-lead if outcome else lead).relu().sum())
        return bool(outcome)

    def _selected(self, call: Call, result: Any) -> Any:
        indices = result[1] if isinstance(result, tuple) else result
        x, is_top = call.input, call.name == "topk"
        dim = call.argument(2 if is_top else 1, "dim")
        if indices.is_floating_point() or (dim is None and not is_top and x.squeeze().ndim != 1):
            return result
        sign = -1 if is_top and call.argument(3, "largest") is False else _SELECTIONS[call.name]
        scores = sign * (x.flatten() if dim is None and not is_top else x).movedim(
            -1 if dim is None else dim, -1
        )
        if (option := self._next(scores, scores.shape[:-1])) is None:
            return result
        rows = scores.reshape(-1, scores.shape[-1])
        wanted = torch.full((len(rows),), option, device=rows.device)
        self.shortfalls.append(margins(rows, wanted).relu().sum())
        forced = indices.clone()
        if is_top:  # The option takes the first place, and the earlier first takes the option's.
            places = forced.movedim(-1 if dim is None else dim, -1)
            places.copy_(places.where(places != option, places[..., :1]))
            places[..., 0] = option
        else:
            forced.fill_(option)
        return type(result)((result[0], forced)) if isinstance(result, tuple) else forced


class _Number(float):
    """What `item` returns: the true value, whose comparisons in Python are choices too."""

    def __new__(cls, value: Tensor, choices: _Choices) -> Self:
        return super().__new__(cls, value.item())

    def __init__(self, value: Tensor, choices: _Choices) -> None:
        self.value, self.choices = value, weakref.ref(choices)  # The model may keep the number.

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[float]]:
        return float, (float(self),)

    def _compared(self, sign: int, other: float, truth: bool) -> bool:
        choices = self.choices()
        outcome = None if choices is None else choices.decide(sign * (self.value - other))
        return truth if outcome is None else outcome

    def __gt__(self, other: float) -> bool:
        return self._compared(1, other, float(self) > other)

    def __ge__(self, other: float) -> bool:
        return self._compared(1, other, float(self) >= other)

    def __lt__(self, other: float) -> bool:
        return self._compared(-1, other, float(self) < other)

    def __le__(self, other: float) -> bool:
        return self._compared(-1, other, float(self) <= other)


@dataclass
class Path:
    """The model with some of its choices forced."""

    network: Network
    outcomes: dict[int, Outcome]
    is_looped: bool  # Whether the model makes its choices for one image after another.

    def __call__(self, x: Tensor) -> Tensor:
        outputs, self.shortfalls = [], list[Tensor]()
        for part in x.split(1) if self.is_looped else [x]:
            with _Choices(self.outcomes) as choices:
                outputs.append(self.network(part))
            self.shortfalls += [one for one in choices.shortfalls if one.requires_grad]
        return torch.cat(outputs)

    def steered(self, margins: Tensor, points: Tensor) -> Tensor:
        """The last call's gradient, turned to where the model would take this path by itself."""
        slopes = [
            gradient_of(goal, points, keeps_graph=True).nan_to_num(0, 0, 0)
            for goal in (margins, -sum(self.shortfalls, margins.new_zeros(())))
        ]
        self.shortfalls = []
        wrong, taken = (one / one.abs().mean((1, 2, 3), True).clamp_min(1e-30) for one in slopes)
        return wrong + torch.where(margins > 0, _STEERING, 1 / _STEERING).view(-1, 1, 1, 1) * taken


@dataclass(frozen=True)
class _Members:
    """One member's outputs, or the mean or the median of them all."""

    network: Network
    classes: int
    which: int | str

    def __call__(self, x: Tensor) -> Tensor:
        members = torch.stack(_members(self.network, x, self.classes) or [self.network(x)])
        if isinstance(self.which, int):
            return members[min(self.which, len(members) - 1)]
        return members.mean(dim=0) if self.which == "mean" else members.quantile(0.5, dim=0)


def _members(network: Network, x: Tensor, classes: int) -> list[Tensor]:
    """The log-probabilities of everything from which the model selects a class for each image."""
    with _Choices({}) as choices:
        network(x)
    found: list[Tensor] = []
    for scores in (choice.scores for choice in choices.made):
        if scores is None or scores.shape[-1] != classes or scores.ndim > 3:
            continue
        if scores.ndim == 3 and len(scores) == len(x) != scores.shape[1]:
            scores = scores.transpose(0, 1)
        if torch.atleast_2d(scores).shape[-2] == len(x) and (
            scores.requires_grad or not x.requires_grad
        ):
            are_shares = (scores >= 0).all() & ((scores.sum(dim=-1) - 1).abs() < 1e-3).all()
            logits = scores.clamp_min(1e-30).log().where(are_shares, scores)
            found += logits.log_softmax(dim=-1).reshape(-1, len(x), classes).unbind()
    return found


def other_paths(
    network: Network, images: Tensor, same_draw: Callable[[], AbstractContextManager[None]]
) -> list[Network]:
    """A stand-in for each path with outputs of its own on these images, and a gradient."""
    with same_draw(), _Choices({}) as choices, torch.no_grad():
        z = network(images)
    if not choices.made:
        return []
    is_looped = sum(choice.shape.numel() == 1 for choice in choices.made) >= len(images)
    seen, paths = list[Tensor](), list[Network]()
    for path in _candidates(network, images, z.shape[1], is_looped):
        with same_draw():
            outputs = _differentiable_outputs(path, images)
        if outputs is not None and not any(_are_alike(outputs, one) for one in seen):
            seen.append(outputs)
            paths.append(path)
        if len(paths) == _MOST_PATHS:
            break
    return [] if len(seen) == 1 and _are_alike(seen[0], z) else paths


def _are_alike(first: Tensor, second: Tensor) -> bool:
    """But for an offset, which no margin shows."""
    return bool((first - second).diff(dim=1).abs().max() <= 1e-4 * first.abs().max())


def _candidates(
    network: Network, images: Tensor, classes: int, is_looped: bool
) -> Iterator[Network]:
    images = images[:1] if is_looped else images
    for usual in (False, True):
        # A way out is so many refusals and one acceptance. The later choices stay the model's.
        refusals: dict[int, Outcome] = {}
        while (place := _next_comparison(network, images, refusals, is_looped)) is not None:
            yield Path(network, refusals | {place: not usual}, is_looped)
            refusals = refusals | {place: usual}
        if refusals:
            yield Path(network, refusals, is_looped)
    for place, choice in enumerate(_choices_made(network, images, {})):
        options = 0 if choice.scores is None or choice.scores.ndim > 3 else choice.scores.shape[-1]
        for option in range(options if options <= _MOST_OPTIONS else 0):
            yield Path(network, {place: option}, is_looped)
    if (count := len(_members(network, images.clone().requires_grad_(), classes))) > 1:
        for which in ("mean", "median", *range(count)):
            yield Path(_Members(network, classes, which), {}, is_looped)


def _choices_made(network: Network, images: Tensor, outcomes: dict[int, Outcome]) -> list[_Choice]:
    with _Choices(outcomes) as choices, torch.no_grad(), may_fail():
        network(images)
    return choices.made


def _next_comparison(
    network: Network, images: Tensor, outcomes: dict[int, Outcome], is_looped: bool
) -> int | None:
    if len(outcomes) == _MOST_PATHS:
        return None
    for place, choice in enumerate(_choices_made(network, images, outcomes)):
        # One outcome for a whole batch is a check of the input, such as `x.max() > 1`.
        if choice.scores is None and place not in outcomes and (choice.shape or is_looped):
            return place
    return None


def _differentiable_outputs(path: Network, images: Tensor) -> Tensor | None:
    points = images.clone().requires_grad_()
    with may_fail():  # A forced choice may be an assertion.
        z = path(points)
        (gradient,) = torch.autograd.grad(z[:, -1].sum(), points)
        if z.isfinite().all() and gradient.any():
            return z.detach()
    return None
