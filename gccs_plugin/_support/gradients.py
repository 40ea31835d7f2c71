"""Getting input gradients from models that were built in unusual ways.

`torch.autograd.grad` fails on a reentrant activation checkpoint. Where a model has one, the block
is run again as ordinary operations, and those outputs are used in its place. That happens in the
calling thread only, and torch itself is left as it is.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from .networks import tensors_in

_CHECKPOINT_NODE = CheckpointFunction._backward_cls
_checkpointed: WeakSet[nn.Module] = WeakSet()


def call_without_checkpoints(model: Callable[..., Any], x: Tensor) -> Any:
    """Return `model(x)`, with no reentrant checkpoint in the graph from `x` to the output."""
    if model not in _checkpointed:
        output = model(x)
        if not has_reentrant_checkpoint(output):
            return output
        _checkpointed.add(model)  # type: ignore[arg-type]
    if torch.is_grad_enabled() and not x.requires_grad:
        # Without a gradient, a first block would leave no node to replace.
        x = x.detach().requires_grad_().clone()
    mode = _Inlined()
    with mode:
        output = model(x)
    return mode.replaced(output)


def has_reentrant_checkpoint(output: Any) -> bool:
    """Return whether the autograd graph of `output` has a reentrant activation checkpoint."""
    waiting = [tensor.grad_fn for tensor in tensors_in(getattr(output, "logits", output))]
    seen = set()
    while waiting:
        node = waiting.pop()
        if isinstance(node, _CHECKPOINT_NODE):
            return True
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return False


class _Inlined(TorchFunctionMode):
    """Replaces each output of a reentrant checkpoint with one that ordinary operations compute."""

    def __init__(self) -> None:
        super().__init__()
        self.plain_outputs: dict[Any, Sequence[Tensor]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return func(*self.replaced(args), **self.replaced(kwargs or {}))

    def replaced(self, values: Any) -> Any:
        if isinstance(values, Tensor):
            return self._plain(values)
        if all(self._plain(tensor) is tensor for tensor in tensors_in(values)):
            return values
        if isinstance(values, Mapping):
            return {key: self.replaced(value) for key, value in values.items()}
        return getattr(values, "_make", type(values))(list(map(self.replaced, values)))

    def _plain(self, tensor: Tensor) -> Tensor:
        node: Any = tensor.grad_fn
        if not isinstance(node, _CHECKPOINT_NODE):
            return tensor
        if node not in self.plain_outputs:
            if not torch.is_grad_enabled():
                return tensor
            self.plain_outputs[node] = self._run_again(node)
        return self.plain_outputs[node][tensor.output_nr]

    def _run_again(self, node: Any) -> Sequence[Tensor]:
        inputs = list(node.inputs)
        for index, saved in zip(node.tensor_indices, node.saved_tensors, strict=True):
            inputs[index] = self._plain(saved)
        with self:  # The block may hold checkpoints of its own.
            outputs = node.run_function(*inputs)
        return self.replaced(outputs if isinstance(outputs, tuple) else (outputs,))


def has_inference_tensors(model: nn.Module) -> bool:
    return any(tensor.is_inference() for tensor in chain(model.parameters(), model.buffers()))


def is_quantised(model: nn.Module) -> bool:
    kinds = chain(map(type, model.modules()), map(type, model.parameters()))
    return any(".quantized" in kind.__module__ or "torchao" in kind.__module__ for kind in kinds)
