"""Working on any device: without needless waits, and with exact kernels where they matter."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

CPU = torch.device("cpu")


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to a device, without waiting for it where that is safe.

    Only a copy from the host can be used before it has arrived, and on MPS not even that.
    """
    return tensor.to(device, non_blocking=tensor.is_cpu and device.type != "mps")


def rows_of(tensor: Tensor, rows: Tensor) -> Tensor:
    """Return `tensor[rows]` for a mask or indices on the host, without synchronising."""
    indices = rows.nonzero().squeeze(1) if rows.dtype == torch.bool else rows
    return tensor.index_select(0, to_device(indices, tensor.device))


def assert_later(valid: Tensor, message: str) -> None:
    """Assert on the device, without making the host wait for the result.

    Some devices have no such assert, so the caller must also make its result NaN.
    """
    if valid.device.type not in ("mps", "meta"):
        torch._assert_async(valid.all(), message)


T = TypeVar("T")

_backends: Any = torch.backends
_CUDNN = _backends.cudnn.conv, _backends.cudnn.rnn
_OTHERS = (
    _backends.cuda.matmul,
    _backends.mkldnn.matmul,
    _backends.mkldnn.conv,
    _backends.mkldnn.rnn,
)
_EXACT, _INHERITED = "ieee", "none"
_RECURRENT = ("lstm", "gru", "rnn")


@contextmanager
def exact_fp32() -> Iterator[None]:
    """Forbid TF32 and bf16 inside float32 products, through both of torch's interfaces."""
    if _are_exact(_CUDNN + _OTHERS):
        yield
        return
    before = {setting: setting.fp32_precision for setting in _CUDNN + _OTHERS}
    overridden: dict[Any, str] = {}
    with ExitStack() as stack:
        stack.callback(_restore_precisions, overridden)
        # The global switch comes first, since a setting that was once written no longer follows it.
        stack.callback(setattr, _backends, "fp32_precision", _backends.fp32_precision)
        _backends.fp32_precision = _EXACT
        for group, older_flag in ((_CUDNN, _older_cudnn_flag), (_OTHERS, _older_matmul_flag)):
            if not _are_exact(group):
                overridden |= {setting: before[setting] for setting in group}
                # The older flag must agree, or reading it raises. One that raises now is left.
                with suppress(RuntimeError):
                    older_flag(stack)
                for setting in group:
                    setting.fp32_precision = _EXACT
        yield


def call_exactly(function: Callable[..., T], *arguments: Any) -> T:
    """Call a function under `exact_fp32`, even one that reads cuDNN's older TF32 flag."""
    with exact_fp32():
        try:
            return function(*arguments)
        except RuntimeError as error:
            if "legacy and new APIs" not in str(error):
                raise
        # Only now is that flag written, which torch cannot undo completely.
        _backends.cudnn.allow_tf32 = False
        try:
            return function(*arguments)
        finally:
            _backends.cudnn.allow_tf32 = True


def _are_exact(settings: tuple[Any, ...]) -> bool:
    return all(setting.fp32_precision in (_EXACT, _INHERITED) for setting in settings)


def _older_cudnn_flag(stack: ExitStack) -> None:
    stack.callback(setattr, _backends.cudnn, "allow_tf32", _backends.cudnn.allow_tf32)
    _backends.cudnn.allow_tf32 = False


def _older_matmul_flag(stack: ExitStack) -> None:
    stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")


def _restore_precisions(values: dict[Any, str]) -> None:
    for setting, value in values.items():
        setting.fp32_precision = _INHERITED  # Reading does not tell whether a value was inherited.
        if setting.fp32_precision != value:
            setting.fp32_precision = value


def is_recurrent(model: nn.Module) -> bool:
    """Return whether the model has a recurrent layer, even in a scripted or exported graph."""
    for part in model.modules():
        names = [getattr(part, "original_name", "")]
        if isinstance(part, torch.fx.GraphModule):
            names += [str(node.target).removeprefix("aten.") for node in part.graph.nodes]
        if isinstance(part, nn.RNNBase) or any(n.lower().startswith(_RECURRENT) for n in names):
            return True
    return False


@contextmanager
def without_cudnn(*, wanted: bool) -> Iterator[None]:
    """Switch cuDNN off if `wanted`.

    Its recurrent layers have no backward pass in eval mode, and never a second derivative.
    """
    was_enabled = _backends.cudnn.enabled
    _backends.cudnn.enabled = was_enabled and not wanted
    try:
        yield
    finally:
        _backends.cudnn.enabled = was_enabled


def uncompiled() -> AbstractContextManager[object]:
    """Return a context in which compiled models run eagerly."""
    # Asking for the stance would import the compiler, which takes seconds.
    in_use = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if in_use else nullcontext()
