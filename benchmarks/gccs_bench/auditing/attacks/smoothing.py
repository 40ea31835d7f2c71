"""Gradients that see past an activation's kinks. The forward pass stays the model's own.

A unit that is off has no gradient, although the attack could switch it on. So in the backward
pass each kink is rounded off, over about the distance that the attack moves that layer's inputs.

The nearest relatives are BPDA (Athalye et al. 2018) and LinBP (Guo et al. 2020), which also change
only the backward pass. Here the width is measured for each layer, and shrinks to zero during a run.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .model import Network


@cache
def plain_name(written: str) -> str:
    """Return the name that a function, its method, operator, overloads and in-place form share."""
    return written.partition(".")[0].strip("_")


class Call:
    """Holds one intercepted call of a torch function, so that it can be inspected or rerun."""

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


class Intercepted(TorchFunctionMode):
    """Lets `handle` run each torch call in the block, or only the calls that have these `names`.

    It sees modules, functions and methods alike, but nothing inside TorchScript.
    """

    def __init__(self, handle: Callable[[Call], Any], names: Collection[str] = ()) -> None:
        super().__init__()
        self.handle, self.names = handle, names

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if self.names and plain_name(getattr(func, "__name__", "")) not in self.names:
            return func(*args, **kwargs or {})
        return self.handle(Call(func, args, kwargs or {}))


_RELU, _MAX_POOL = "relu", "max_pool2d"
# These elementwise functions have kinks, flat stretches or ripples.
_OTHERS = {
    *("leaky_relu", "prelu", "relu6", "hardtanh", "threshold", "hardsigmoid", "hardswish"),
    *("clamp", "clamp_min", "clamp_max", "clip", "abs", "softshrink", "hardshrink"),
    *("sigmoid", "tanh", "sin", "cos", "remainder", "mod", "fmod", "frac"),
}
_SMOOTHED = {_RELU, _MAX_POOL, *_OTHERS}
# A secant over this many widths is as steep as the sigmoid at its centre.
_SECANT_REACH = 2
# Lower exponents would lead to denormal numbers, which are slow.
_LEAST_EXPONENT = -30


@dataclass(frozen=True)
class Smoothing:
    """Holds how far an attack moves the inputs of each activation, in the order of the calls."""

    distances: Sequence[float] = ()

    @classmethod
    def between(cls, network: Network, clean: Tensor, attacked: Tensor) -> "Smoothing":
        """Measure how far each activation's inputs move from `clean` to `attacked`."""
        before, after = _inputs(network, clean), _inputs(network, attacked)
        distances = [_distance(*pair) for pair in zip(before, after, strict=False)]
        return cls(torch.stack(distances).tolist() if distances else ())

    def applied(self, width: float) -> AbstractContextManager[object]:
        """Smooth the gradient of the block's forward pass, over this share of the distances."""
        if not (width and any(self.distances)):
            return nullcontext()
        return _Smoothed([width * distance for distance in self.distances])


NO_SMOOTHING = Smoothing()


def _distance(before: Tensor, after: Tensor) -> Tensor:
    """Return the typical change of a unit, which for normal changes is their standard deviation.

    Units that a sparse attack leaves alone do not count.
    """
    if before.shape != after.shape or not after.numel():
        return after.new_zeros((), dtype=torch.float32)
    change = (after.float() - before.float()).nan_to_num_(0, 0, 0).abs_()
    largest = change.max()
    squares = change.div_(largest).square_()  # Unscaled, the fourth powers could overflow.
    return largest * (squares.square().sum() / (3 * squares.sum())).sqrt().nan_to_num(0)


def _inputs(network: Network, points: Tensor) -> list[Tensor]:
    """Return the input of each activation."""
    inputs = []

    def record(call: Call) -> Any:
        if call.is_differentiated:
            inputs.append(call.input.detach().clone())
        return call.run()

    with Intercepted(record, _SMOOTHED):
        network(points.detach().requires_grad_())
    return inputs


class _Smoothed(Intercepted):
    """Replaces each activation's gradient with one that is smoothed over the next of `widths`."""

    def __init__(self, widths: list[float]) -> None:
        super().__init__(self._activate, _SMOOTHED)
        self.widths, self.in_forward = iter(widths), True

    def __exit__(self, *error: Any) -> None:
        self.in_forward = False
        super().__exit__(*error)

    def _activate(self, call: Call) -> Any:
        width = next(self.widths, 0) if call.is_differentiated else 0
        if not width:
            return call.run()
        if call.name == _MAX_POOL:
            result = call.run()
            backward = _pool_backward(call, result, width)
        else:
            derivative = _derivative(call, width)  # The call itself may overwrite its input.
            result = call.run()
            backward = partial(_times, derivative) if derivative.shape == call.input.shape else None
        # A view that was changed in place has its base's node, whose gradient has another shape.
        if backward and not result._is_view() and result.grad_fn:
            result.grad_fn.register_hook(partial(self._replace, backward))
        return result

    def _replace(self, backward: Network, of_inputs: Any, of_outputs: Any) -> Any:
        # Some models take a gradient on the way forward, and their outputs depend on it.
        if self.in_forward or of_inputs[0] is None or of_outputs[0] is None:
            return None
        return backward(of_outputs[0]).to(of_inputs[0].dtype), *of_inputs[1:]


def _times(derivative: Tensor, gradient: Tensor) -> Tensor:
    """Multiply, in place if the graph is used once: new memory costs a CPU more than a product."""
    is_reused = torch._C._autograd._get_current_graph_task_keep_graph()
    return derivative * gradient if is_reused else derivative.mul_(gradient)


def _derivative(call: Call, width: float) -> Tensor:
    x = call.input.detach()
    if call.name == _RELU:
        return x.mul(1 / width).clamp_min_(_LEAST_EXPONENT).sigmoid_()
    reach = _SECANT_REACH * width
    with torch.no_grad():
        return (call.run_on(x + reach) - call.run_on(x - reach)).div_(2 * reach)


def _pool_backward(call: Call, result: Tensor, width: float) -> Network | None:
    """Share each window's gradient among its values by their softmax."""
    x, highest = call.input.detach(), result.detach()
    size = _pair(call.argument(1, "kernel_size"))
    stride = _pair(call.argument(2, "stride") or size)
    padding = _pair(call.argument(3, "padding") or 0)
    if x.ndim != 4 or _pair(call.argument(4, "dilation") or 1) != (1, 1):
        return None
    tiles = x.shape[2:] == (highest.shape[2] * size[0], highest.shape[3] * size[1])
    if tiles and stride == size and padding == (0, 0):
        return _tiled_pool_backward(x, highest, size, width)
    spans = [step * (count - 1) + 1 for step, count in zip(stride, highest.shape[2:], strict=True)]
    after = [max(0, spans[i] + size[i] - 1 - padding[i] - x.shape[2 + i]) for i in (0, 1)]
    down, across = (slice(padding[i], padding[i] + x.shape[2 + i]) for i in (0, 1))
    if any((*padding, *after)):
        x = functional.pad(x, (padding[1], after[1], padding[0], after[0]), value=-torch.inf)
    # Each of these picks one place of every window.
    places = [
        (..., slice(top, top + spans[0], stride[0]), slice(left, left + spans[1], stride[1]))
        for top, left in product(*map(range, size))
    ]
    weights = [
        (x[place] - highest).mul_(1 / width).clamp_min_(_LEAST_EXPONENT).exp_() for place in places
    ]
    total = sum(weights[1:], weights[0])

    def backward(gradient: Tensor) -> Tensor:
        shared, each = torch.zeros_like(x), gradient / total
        for place, weight in zip(places, weights, strict=True):
            shared[place].addcmul_(weight, each)
        return shared[..., down, across]

    return backward


def _tiled_pool_backward(
    x: Tensor, highest: Tensor, size: tuple[int, int], width: float
) -> Network:
    """Share the gradient by softmax in a few operations, where the windows tile the image."""
    spread = partial(functional.interpolate, size=x.shape[2:], mode="nearest-exact")
    weights = (x - spread(highest)).mul_(1 / width).clamp_min_(_LEAST_EXPONENT).exp_()
    total = functional.avg_pool2d(weights, size, divisor_override=1)
    return lambda gradient: spread(gradient / total).mul_(weights)


def _pair(value: int | Sequence[int]) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])
