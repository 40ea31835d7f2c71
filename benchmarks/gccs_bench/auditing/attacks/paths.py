"""Surrogates for the paths that a model could take on an image, such as its early exits.

Early exits, cascades and routers choose a path by their input. The gradient of the chosen path is
true, but blind to the others. Each surrogate forces some of the model's choices, so that its
outputs and gradient are those of another path. A vote has no useful gradient at all, so there the
surrogates are its members. They only guide the attack, and the real model judges every point.

The nearest relatives are the attacks of Hu et al. (2020) on networks with several exits. Those are
given the exits. Here they are found by watching the model run, and the attack also steers each
image to where the model takes the path by itself.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gccs_adapters.gradients import gradient_of
from gccs_plugin.adversarial.ascent import margins

from .model import ModelUnderAttack, Network, may_fail
from .smoothing import Call

# Each path gets all the gradient stages, so this cap bounds the cost.
_MOST_PATHS = 24
# A selection among more options than this is pooling or attention, and no router.
_MOST_OPTIONS = 64
# Until a path's output is wrong, that goal has this many times the weight of getting the model to
# take the path. Afterwards the weights are swapped.
_STEERING = 2
# A threshold on a Python number is sought between minus and plus this value, which covers
# probabilities, entropies and logits. These bisections place it to within about 1e-5.
_LARGEST_THRESHOLD, _BISECTIONS = 1e3, 20
# A number at which the outputs change in more places than this enters them by arithmetic.
_MOST_THRESHOLDS = 3

_COMPARISONS = {"gt": 1, "ge": 1, "lt": -1, "le": -1}
_SELECTIONS = {"argmax": 1, "max": 1, "topk": 1, "argmin": -1, "min": -1}

# The keys number the choices in the order in which they are made. A comparison is forced to be true
# or false, a selection to take one option, and a number to lie in one interval.
Outcomes = dict[int, Any]


@dataclass(frozen=True)
class _Comparison:
    """Describes a comparison with one result for each image. `sign` is 1 for left > right."""

    left: Tensor
    right: Tensor | float
    sign: int
    outcome_type = bool

    @property
    def shape(self) -> torch.Size:
        return self.left.shape

    def forced(self, result: Tensor, outcome: Any) -> Tensor:
        return torch.full_like(result, outcome)

    def shortfall(self, outcome: Any) -> Tensor:
        """Return how far the inputs are from giving this outcome without being forced."""
        lead = self.sign * (self.left - self.right)
        return (-lead if outcome else lead).relu().sum()


@dataclass(frozen=True)
class _Selection:
    """Describes an argmax, argmin or topk. `sign` is 1 if it takes the highest value."""

    values: Tensor
    dim: int | None
    sign: int
    outcome_type = int

    @property
    def scores(self) -> Tensor:
        """The values with the options last, and with a sign by which the highest wins."""
        values = self.values.flatten() if self.dim is None else self.values.movedim(self.dim, -1)
        return self.sign * values

    @property
    def shape(self) -> torch.Size:
        return self.scores.shape[:-1]

    def forced(self, result: Any, option: int) -> Any:
        indices = (result[1] if isinstance(result, tuple) else result).clone()
        if indices.ndim < self.values.ndim or self.dim is None:
            indices.fill_(option)
        else:  # The option takes the first place, and the earlier first takes the option's.
            places = indices.movedim(self.dim, -1)
            places.copy_(places.where(places != option, places[..., :1]))
            places[..., 0] = option
        return (result[0], indices) if isinstance(result, tuple) else indices

    def shortfall(self, option: int) -> Tensor:
        rows = self.scores.reshape(-1, self.scores.shape[-1])
        return margins(rows, torch.full((len(rows),), option, device=rows.device)).relu().sum()


@dataclass(frozen=True)
class _Number:
    """Describes a value that leaves torch by `item` or `float`, so its comparisons are hidden."""

    value: Tensor
    shape, outcome_type = torch.Size(), tuple

    def forced(self, result: float, interval: tuple[float, float]) -> float:
        return sum(interval) / 2

    def shortfall(self, interval: tuple[float, float]) -> Tensor:
        low, high = interval
        return ((low - self.value).relu() + (self.value - high).relu()).sum()


_Choice = _Comparison | _Selection | _Number


def _choice_in(call: Call, result: Any) -> _Choice | None:
    x = call.input
    if not (isinstance(x, Tensor) and x.is_floating_point() and x.numel()):
        return None
    if call.name in ("local_scalar_dense", "item"):
        return _Number(x)
    if call.name in _COMPARISONS and x.numel() == x.shape[:1].numel():
        return _Comparison(x, call.argument(1, "other"), _COMPARISONS[call.name])
    if call.name == "topk":
        dim, is_largest = call.argument(2, "dim"), call.argument(3, "largest") is not False
        return _Selection(x, -1 if dim is None else dim, 1 if is_largest else -1)
    if call.name in _SELECTIONS:
        indices, dim = result[1] if isinstance(result, tuple) else result, call.argument(1, "dim")
        if not indices.is_floating_point() and (dim is not None or x.squeeze().ndim == 1):
            return _Selection(x, dim, _SELECTIONS[call.name])
    return None


class _Choices(TorchDispatchMode):
    """Lists the choices of one forward pass, and forces those that have an outcome.

    A dispatch mode sees inside TorchScript too. But autograd does not record what it computes, so
    the choices only keep their inputs, from which shortfalls are computed after the pass.
    """

    def __init__(self, outcomes: Outcomes) -> None:
        super().__init__()
        self.outcomes, self.made = outcomes, list[_Choice]()
        self.forced: list[tuple[_Choice, Any]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Spare every audit the import of the compiler, which the audit turns off anyway."""
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        call = Call(func, args, kwargs or {})
        result = call.run()
        if (choice := _choice_in(call, result)) is None:
            return result
        outcome: Any = self.outcomes.get(len(self.made))
        self.made.append(choice)
        # On other images, a choice of another kind may come in that place.
        is_forced = type(outcome) is choice.outcome_type
        if not is_forced:
            return result
        self.forced.append((choice, outcome))
        return choice.forced(result, outcome)


@contextmanager
def _forcing(outcomes: Outcomes) -> Iterator[_Choices]:
    # TorchScript's optimiser would fuse the choices with other operations, and so hide them.
    with torch.jit.optimized_execution(should_optimize=False), _Choices(outcomes) as choices:
        yield choices


@dataclass
class Path:
    """Runs the model with some of its choices forced.

    `is_looped` says whether the model makes its choices for one image after another.
    """

    network: Network
    outcomes: Outcomes
    is_looped: bool

    def __call__(self, x: Tensor) -> Tensor:
        outputs, self.forced = [], list[tuple[_Choice, Any]]()
        for part in x.split(1) if self.is_looped else [x]:
            with _forcing(self.outcomes) as choices:
                outputs.append(self.network(part))
            self.forced += choices.forced
        return torch.cat(outputs)

    def gradient(self, margins: Tensor, points: Tensor) -> Tensor:
        """Return the last call's gradient, steered to where the model takes this path by itself."""
        shortfalls = [choice.shortfall(outcome) for choice, outcome in self.forced]
        self.forced = []
        gradients = [
            gradient_of(goal, points, keeps_graph=True).nan_to_num(0, 0, 0)
            for goal in (margins, -sum(shortfalls, margins.new_zeros(())))
        ]
        to_error, to_path = (
            gradient / gradient.abs().mean(dim=(1, 2, 3), keepdim=True).clamp_min(1e-30)
            for gradient in gradients
        )
        weight = torch.where(margins > 0, _STEERING, 1 / _STEERING)
        return to_error + weight.view(-1, 1, 1, 1) * to_path


@dataclass(frozen=True)
class _Members:
    """Returns the outputs of one member of a vote, or the mean or median of all its members."""

    network: Network
    classes: int
    which: int | str

    def __call__(self, x: Tensor) -> Tensor:
        members = torch.stack(_members(self.network, x, self.classes) or [self.network(x)])
        if isinstance(self.which, int):
            return members[min(self.which, len(members) - 1)]
        return members.mean(dim=0) if self.which == "mean" else members.quantile(0.5, dim=0)


def _members(network: Network, x: Tensor, classes: int) -> list[Tensor]:
    """Return the log-probabilities of every tensor from which the model selects images' classes."""
    with _forcing({}) as choices:
        network(x)
    found: list[Tensor] = []
    for scores in (choice.scores for choice in choices.made if isinstance(choice, _Selection)):
        if scores.shape[-1] != classes or scores.ndim > 3:
            continue
        if scores.ndim == 3 and len(scores) == len(x) != scores.shape[1]:
            scores = scores.transpose(0, 1)
        is_differentiable = scores.requires_grad or not x.requires_grad
        if torch.atleast_2d(scores).shape[-2] == len(x) and is_differentiable:
            are_probabilities = (scores >= 0).all() & ((scores.sum(dim=-1) - 1).abs() < 1e-3).all()
            logits = scores.clamp_min(1e-30).log().where(are_probabilities, scores)
            found += logits.log_softmax(dim=-1).reshape(-1, len(x), classes).unbind()
    return found


def other_paths(model: ModelUnderAttack, images: Tensor) -> list[Path]:
    """Return a surrogate for each path that has a gradient and distinct outputs on these images."""
    z, made = _tried(model, images, {})
    if z is None or not made:
        return []
    is_looped = sum(choice.shape.numel() == 1 for choice in made) >= len(images)
    seen, paths = list[Tensor](), list[Path]()
    for path in _candidates(model, images[:1] if is_looped else images, is_looped=is_looped):
        with model.same_draw(0):
            outputs = _differentiable_outputs(path, images)
        if outputs is not None and not any(_are_alike(outputs, earlier) for earlier in seen):
            seen.append(outputs)
            paths.append(path)
        if len(paths) == _MOST_PATHS:
            break
    return [] if len(seen) == 1 and _are_alike(seen[0], z) else paths


def _candidates(model: ModelUnderAttack, images: Tensor, *, is_looped: bool) -> Iterator[Path]:
    # To reach an exit, a model passes some branches on one side and then leaves on the other. Its
    # code may make either side the one that goes on, so both are tried. Later choices stay free.
    for side in (0, -1):
        passed: Outcomes = {}
        while branch := _next_branch(model, images, passed, is_looped=is_looped):
            place, outcomes = branch
            going_on = outcomes.pop(side)
            yield from (Path(model.logits, passed | {place: way}, is_looped) for way in outcomes)
            passed = passed | {place: going_on}
        if passed:
            yield Path(model.logits, passed, is_looped)
    for place, choice in enumerate(_tried(model, images, {})[1]):
        if isinstance(choice, _Selection) and choice.scores.ndim <= 3:
            options = choice.scores.shape[-1]
            if options <= _MOST_OPTIONS:
                yield from (Path(model.logits, {place: way}, is_looped) for way in range(options))
    members = len(_members(model.logits, images.clone().requires_grad_(), model.num_classes))
    if members > 1:
        for which in ("mean", "median", *range(members)):
            yield Path(_Members(model.logits, model.num_classes, which), {}, is_looped)


def _next_branch(
    model: ModelUnderAttack, images: Tensor, passed: Outcomes, *, is_looped: bool
) -> tuple[int, list[Any]] | None:
    """Return the place and the possible outcomes of the first branch after those passed."""
    if len(passed) == _MOST_PATHS:
        return None
    for place, choice in enumerate(_tried(model, images, passed)[1]):
        # One outcome for a whole batch is a check of the input, such as `x.max() > 1`.
        if place <= max(passed, default=-1) or not (choice.shape or is_looped):
            continue
        if isinstance(choice, _Comparison):
            return place, [False, True]
        if isinstance(choice, _Number) and (ways := _intervals(model, images, passed, place)):
            return place, list(ways)
    return None


def _intervals(
    model: ModelUnderAttack, images: Tensor, passed: Outcomes, place: int
) -> list[tuple[float, float]]:
    """Return the intervals between the thresholds with which the model compares a number.

    A threshold shows as a jump in the outputs when the number is replaced. The list is empty if
    there is none, or if the outputs follow the number smoothly.
    """

    def outputs_at(position: float) -> Tensor | None:
        value = math.sinh(position)  # The bisection is then finest near zero.
        return _tried(model, images, passed | {place: (value, value)})[0]

    end = math.asinh(_LARGEST_THRESHOLD)
    edges, last = [-end], outputs_at(end)
    while not _are_alike(first := outputs_at(edges[-1]), last):
        if len(edges) > _MOST_THRESHOLDS:
            return []
        low, high = edges[-1], end
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if _are_alike(first, outputs_at(middle)) else (low, middle)
        edges.append(high)
    return list(pairwise(map(math.sinh, [*edges, end]))) if len(edges) > 1 else []


def _tried(
    model: ModelUnderAttack, images: Tensor, outcomes: Outcomes
) -> tuple[Tensor | None, list[_Choice]]:
    """Return the outputs, or None if the model fails under these outcomes, and its choices."""
    z = None
    with model.same_draw(0), torch.no_grad(), _forcing(outcomes) as choices, may_fail():
        z = model.logits(images)
    return z, choices.made


def _are_alike(first: Tensor | None, second: Tensor | None) -> bool:
    """Return whether two outputs are the same but for an offset, which no margin shows."""
    if first is None or second is None:
        return first is second
    return bool((first - second).diff(dim=1).abs().max() <= 1e-4 * first.abs().max())


def _differentiable_outputs(path: Path, images: Tensor) -> Tensor | None:
    points = images.clone().requires_grad_()
    with may_fail():  # A forced choice may be an assertion.
        z = path(points)
        (gradient,) = torch.autograd.grad(z[:, -1].sum(), points)
        if z.isfinite().all() and gradient.any():
            return z.detach()
    return None
