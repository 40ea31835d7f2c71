"""A copy of the model whose gradient passes through whatever cuts it off.

This is BPDA (Athalye et al. 2018), except that the steps without a gradient are found and replaced
automatically. The copy only guides the attack, and the real model judges every point.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gccs_adapters.gradients import gradient_failure
from gccs_adapters.memory import is_out_of_memory

from .model import may_fail
from .smoothing import Call, Intercepted

_CUTS = {"detach", "data"}
_LEAVING_TORCH = {"numpy", "array", "dlpack"}
_DESCRIPTIONS = {"shape", "size", "dim", "ndim", "len", "dtype", "device", "requires_grad"}
_ROUNDINGS = {"round", "floor", "ceil", "trunc", "fix"}
_DIVISIONS = {"floor_divide", "floordiv"}
_SIGNS = {"sign", "sgn"}
_COMPARISONS = {"gt": 1, "ge": 1, "greater": 1, "lt": -1, "le": -1, "less": -1}
_CASTS = {"to", "type", "type_as", "byte", "char", "short", "int", "long", "float", "double"}
# A threshold gets the gradient of a sigmoid, whose width is this share of the values' mean distance
# from it. A wider one gives distant values a gradient too, but favours the near ones less.
_STEP_WIDTH = 0.25
# Images that return from outside autograd get the gradient of those that left, if the two correlate
# this well. A lower limit would bypass stronger filters, but could join unrelated tensors.
_LEAST_CORRELATION = 0.7


class _Bypassed(nn.Module):
    """Runs a copy of the network, and notes in `mended` whether any step needed a bypass."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = copy.deepcopy(network)  # Its buffers could end up in the graph.
        self.mended = False

    def forward(self, x: Tensor) -> Tensor:
        is_differentiated = x.requires_grad and torch.is_grad_enabled()
        reconnection = _Reconnection()
        with torch.enable_grad():  # What is replaced is found by following the gradient.
            start = x if is_differentiated else x.detach().requires_grad_()
            with Intercepted(reconnection.run):
                z = self.network(start)
        self.mended |= reconnection.mended
        return z if is_differentiated else z.detach()


def bypassed(network: nn.Module, images: Tensor) -> nn.Module | None:
    """Return a differentiable copy, or None if it is not needed or the model fails that way."""
    copied = None
    with may_fail():  # The user's code may fail in this mode, and then nothing is mended.
        copied = _Bypassed(network)
        copied(images.clone().requires_grad_())
    try:
        return copied if copied and copied.mended and not gradient_failure(copied, images) else None
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):  # That is harmless behind a cut.
            raise
        return None


def has_steps(network: nn.Module, images: Tensor) -> bool:
    """Return whether the network rounds or compares something that depends on the images."""
    are_steps = []

    def watch(call: Call) -> Any:
        are_steps.append(call.is_differentiated and _soft_form(call) is not None)
        return call.run()

    with Intercepted(watch):
        network(images.clone().requires_grad_())
    return any(are_steps)


def _with_gradient_of(soft: Tensor, hard: Tensor) -> Tensor:
    return hard + (soft - soft.detach())


def _soft_step(x: Tensor) -> Tensor:
    return torch.sigmoid(x / (_STEP_WIDTH * x.detach().abs().mean()).clamp_min(1e-30))


def _soft_form(call: Call) -> Tensor | None:
    """Return a differentiable surrogate for a rounding, comparison or cast, or else None."""
    x = call.input
    if call.name in _ROUNDINGS:
        return x
    if call.name in _DIVISIONS or call.kwargs.get("rounding_mode"):
        return x / call.argument(1, "other")
    if call.name in _SIGNS:
        return 2 * _soft_step(x)
    if call.name in _COMPARISONS:
        return _soft_step(_COMPARISONS[call.name] * (x - call.argument(1, "other")))
    if call.name in _CASTS and isinstance(cast := call.run(), Tensor):
        return None if cast.is_floating_point() else x
    return None


def _is_label_of(logits: Tensor, output: Tensor) -> bool:
    """Return whether `output` has one value for the top class, and another for all the rest."""
    output = output.to(logits)
    top = nn.functional.one_hot(logits.argmax(dim=1), logits.shape[1]).bool()
    high, low = output.max(), output.min()
    answered = output.any(dim=1, keepdim=True)  # A model that abstains has a row of zeros.
    is_varied = bool(high > low) or not answered.any()
    return is_varied and torch.equal(output, high.where(top & answered, low))


class _Reconnection:
    """Gives a surrogate gradient to each operation of a forward pass that would have none."""

    def __init__(self) -> None:
        self.mended = False
        # Integers and booleans carry no gradient, so theirs waits here until they are floats again.
        self.soft_forms = WeakIdKeyDictionary()
        # For each shape, this holds the last images or logits that had a gradient.
        self.latest: dict[torch.Size, Tensor] = {}

    def run(self, call: Call) -> Any:
        if call.name == "set_grad_enabled":
            return call.run()
        was_enabled = torch.is_grad_enabled()
        try:
            with torch.enable_grad():
                return self._reconnected(call, was_enabled=was_enabled)
        except (RuntimeError, TypeError, IndexError) as error:
            if is_out_of_memory(error):
                raise
        with torch.no_grad():  # This step stays cut, and the others are still bypassed.
            return call.run()

    def _reconnected(self, call: Call, *, was_enabled: bool) -> Any:
        x = call.input
        if call.name == "where" and (chosen := self._where(call)) is not None:
            return chosen
        if not call.is_differentiated:
            surrogate = self._surrogate_input(call)
            self.mended |= surrogate is not None
            return self._as_floats_again(call) if surrogate is None else call.run_on(surrogate)
        if x.ndim in (2, 4):
            self.latest[x.shape] = x
        self.mended |= not was_enabled or call.name in _CUTS
        if call.name in _CUTS:
            return x
        if call.name in _LEAVING_TORCH:
            return call.run_on(x.detach())
        soft = _soft_form(call)
        if soft is None:
            return self._with_some_derivative(x, call.run())
        hard = call.run_on(x.detach().clone()).detach()
        if not hard.is_floating_point():
            self.soft_forms[hard] = soft
            return hard
        self.mended = True
        result = _with_gradient_of(soft, hard)
        return x.copy_(result) if call.is_in_place else result

    def _with_some_derivative(self, x: Tensor, result: Any) -> Any:
        """Give an operation without a derivative the identity's, lest the backward pass fail."""
        node = result.grad_fn if isinstance(result, Tensor) else None
        if node is None or "NotImplemented" not in node.name():
            return result
        self.mended = True
        return _with_gradient_of(x, result.detach()) if result.shape == x.shape else result.detach()

    def _where(self, call: Call) -> Tensor | None:
        """Run `where`, which takes only booleans, and then add the condition's gradient."""
        if len(call.args) != 3:
            return None
        first, second, otherwise = call.args
        condition, then = (first, second) if call.function is torch.where else (second, first)
        if (soft := self.soft_forms.get(condition)) is None:
            return None
        self.mended = True
        return _with_gradient_of(soft * torch.as_tensor(then - otherwise).detach(), call.run())

    def _surrogate_input(self, call: Call) -> Tensor | None:
        """Return a differentiable form of images from outside autograd, or of one-hot labels."""
        x = call.input
        if not isinstance(x, Tensor) or x in self.soft_forms or call.name in _DESCRIPTIONS:
            return None
        if (earlier := self.latest.get(x.shape)) is None or call.is_in_place:
            return None
        if x.ndim == 2:
            is_label = call.name == "float" and _is_label_of(earlier.detach(), x)
            return earlier if is_label else None
        if call.name in _LEAVING_TORCH or not x.is_floating_point():
            return None
        pair = torch.stack([earlier.detach().flatten(), x.flatten().to(earlier)]).cov()
        if not pair[0, 1] > _LEAST_CORRELATION * pair.diagonal().prod().sqrt():
            return None
        return _with_gradient_of(earlier.to(x) * float(pair[0, 1] / pair[0, 0]), x)

    def _as_floats_again(self, call: Call) -> Any:
        result = call.run()
        soft = self.soft_forms.get(call.input) if isinstance(call.input, Tensor) else None
        if soft is None or not (isinstance(result, Tensor) and result.is_floating_point()):
            return result
        self.mended = True
        floats = _with_gradient_of(soft, call.input)
        return floats.to(result) if call.name in _CASTS else call.run_on(floats)
