"""Choosing among PyTorch's kernels, whose fastest are not always exact or differentiable."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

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
def without_cudnn(wanted: bool) -> Iterator[None]:
    """Switch cuDNN off if `wanted`.

    Its recurrent layers have no backward pass in eval mode, and never a second derivative.
    """
    was_enabled = _backends.cudnn.enabled
    _backends.cudnn.enabled = was_enabled and not wanted
    try:
        yield
    finally:
        _backends.cudnn.enabled = was_enabled


@contextmanager
def twice_differentiable(model: nn.Module) -> Iterator[None]:
    """Avoid the kernels that lack a second derivative, such as fused attention."""
    with sdpa_kernel(SDPBackend.MATH), without_cudnn(is_recurrent(model)), uncompiled():
        yield


def uncompiled() -> AbstractContextManager[object]:
    # Asking for the stance would import the compiler, which takes seconds.
    in_use = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if in_use else nullcontext()


@contextmanager
def deterministic() -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS reads it at its start.
    was_on = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    except RuntimeError as error:
        operation, lacks, _ = str(error).partition(" does not have a deterministic implementation")
        if not lacks:
            raise
        raise ValueError(f"PyTorch has no deterministic kernel for {operation}.") from error
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warned_only)
