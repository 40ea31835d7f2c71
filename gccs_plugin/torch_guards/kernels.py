"""Choosing among PyTorch's kernels, whose fastest are not always exact or differentiable."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

_backends: Any = torch.backends
_PRECISIONS = (
    *(_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn),
    *(_backends.mkldnn.matmul, _backends.mkldnn.conv, _backends.mkldnn.rnn),
)
_EXACT, _INHERITED = "ieee", "none"
_RECURRENT = ("lstm", "gru", "rnn")


@contextmanager
def exact_fp32() -> Iterator[None]:
    """No TF32 or bf16 inside float32 products, whichever of torch's two interfaces allowed it."""
    before = [setting.fp32_precision for setting in _PRECISIONS]
    if set(before) <= {_EXACT, _INHERITED}:
        yield
        return
    with ExitStack() as stack:
        stack.callback(_restore_precisions, before)
        # The older flags must agree, or reading them raises. It does already if the caller used
        # the newer interface, and then they stay as they are.
        with suppress(RuntimeError):
            stack.callback(setattr, _backends.cudnn, "allow_tf32", _backends.cudnn.allow_tf32)
            _backends.cudnn.allow_tf32 = False
        with suppress(RuntimeError):
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for setting in _PRECISIONS:
            setting.fp32_precision = _EXACT
        yield


def _restore_precisions(values: list[str]) -> None:
    for setting, value in zip(_PRECISIONS, values, strict=True):
        setting.fp32_precision = _INHERITED  # Reading does not tell whether a value was inherited.
        if setting.fp32_precision != value:
            setting.fp32_precision = value


def is_recurrent(model: nn.Module) -> bool:
    """Scripted and exported models keep only the names of their layers."""
    for part in model.modules():
        names = [getattr(part, "original_name", "")]
        if isinstance(part, torch.fx.GraphModule):
            names += [str(node.target).removeprefix("aten.") for node in part.graph.nodes]
        if isinstance(part, nn.RNNBase) or any(n.lower().startswith(_RECURRENT) for n in names):
            return True
    return False


@contextmanager
def without_cudnn(wanted: bool) -> Iterator[None]:
    """Its recurrent layers have no backward pass in eval mode, and never a second one."""
    was_enabled = _backends.cudnn.enabled
    _backends.cudnn.enabled = was_enabled and not wanted
    try:
        yield
    finally:
        _backends.cudnn.enabled = was_enabled


@contextmanager
def twice_differentiable(model: nn.Module) -> Iterator[None]:
    """Fused attention and compiled code have no second derivative either."""
    with sdpa_kernel(SDPBackend.MATH), without_cudnn(is_recurrent(model)), uncompiled():
        yield


def uncompiled() -> AbstractContextManager[object]:
    # Asking for the stance would import the compiler, which takes seconds.
    in_use = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if in_use else nullcontext()


@contextmanager
def deterministic() -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Read when cuBLAS first runs.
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
