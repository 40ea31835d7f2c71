"""The optimisers that a schedule can name."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, AdamW, Optimizer

from ..devices import has_native_bf16
from ..options.sections import Schedule

_MOMENTUM = 0.9
# Five steps of Jordan et al.'s quintic take all but the smallest singular values to about one.
_QUINTIC, _STEPS = (3.4445, -4.7750, 2.0315), 5
_ADAMS_UPDATE = 0.2  # AdamW's update has about this root mean square at a learning rate of one.


def build_optimizers(
    weights: Sequence[Tensor], schedule: Schedule, *, capturable: bool = False
) -> list[Optimizer]:
    """Build torch's SGD or AdamW, or Muon for the weight matrices and AdamW for the rest.

    Weight decay applies to every trained parameter, including biases and batch norm. If the
    optimisers are `capturable` in a CUDA graph, each learning rate is a tensor on the device.
    """
    rate: float | Tensor = schedule.learning_rate
    if capturable:
        rate = torch.full((), schedule.learning_rate, device=weights[0].device)
    shared: dict[str, Any] = {"lr": rate, "weight_decay": schedule.weight_decay}
    with_momentum: dict[str, Any] = {**shared, "momentum": _MOMENTUM, "nesterov": schedule.nesterov}
    if schedule.optimizer == "sgd":
        return [SGD(weights, **with_momentum, fused=capturable or None)]
    matrices = [weight for weight in weights if schedule.optimizer == "muon" and weight.ndim > 1]
    others = [weight for weight in weights if schedule.optimizer != "muon" or weight.ndim <= 1]
    optimizers: list[Optimizer] = [Muon(matrices, with_momentum)] if matrices else []
    if others:
        optimizers.append(AdamW(others, **shared, fused=True, capturable=capturable))
    return optimizers


def set_rate(optimizers: Sequence[Optimizer], rate: float) -> None:
    for group in (optimizer.param_groups[0] for optimizer in optimizers):
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate


class Muon(Optimizer):
    """Implements Muon (Jordan et al. 2024), with updates of AdamW's size (Liu et al. 2025).

    Its nearest relative is torch.optim.Muon with adjust_lr_fn="match_rms_adamw". This one also
    takes convolutions, flattened to matrices, and uses bf16 only where the device has it natively.
    """

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        rate, momentum = group["lr"], group["momentum"]
        kept = 1 - rate * group["weight_decay"]
        for weight in group["params"]:
            if weight.grad is None:
                continue
            if not (state := self.state[weight]):
                state["momentum_buffer"] = torch.zeros_like(weight)
            mean = state["momentum_buffer"].lerp_(weight.grad, 1 - momentum)
            matrix = (weight.grad.lerp(mean, momentum) if group["nesterov"] else mean).flatten(1)
            size = rate * _ADAMS_UPDATE * max(matrix.shape) ** 0.5
            weight.mul_(kept).sub_(orthogonalised(matrix).reshape(weight.shape).to(weight) * size)


def orthogonalised(matrix: Tensor) -> Tensor:
    """Orthogonalise by Newton-Schulz steps, on the side that gives the smaller Gram matrix."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = _QUINTIC
    x = matrix / matrix.norm().clamp_min(1e-12)
    x = x.bfloat16() if has_native_bf16(x.device) else x
    for _ in range(_STEPS):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
