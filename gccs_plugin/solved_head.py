"""The head that minimises the squared distance to the centres: ridge regression."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from ._support.checks import check_class_indices
from ._support.devices import exact_fp32
from ._support.networks import frozen, in_mode, placement
from .heads import Layer
from .simplex import Simplex

# This bounds the numbers in all the images' features, or in their targets, to save memory.
MOST_VALUES = 2**27
# The ridge penalties are relative to the mean eigenvalue of the features' Gram matrix.
_PENALTIES = torch.logspace(-4, 3, 15, dtype=torch.float64)
# The outputs must be linear in the head to this share of their size, which half precision meets.
_TOLERANCE = 0.05


def solve_head(
    model: nn.Module,
    layers: Sequence[Layer],
    simplex: Simplex,
    batches: Iterable[tuple[Tensor, Tensor]],
) -> None:
    """Set the weights of `layers`, which together produce the model's outputs."""
    rows, labels, count = [], [], 0
    for x, y in batches:
        check_class_indices(y, simplex.num_classes)
        features, bias_gain = _features(model, layers, x)
        rows.append(features)
        labels.append(y.cpu())
        count += len(x)
        if count > (most := MOST_VALUES // max(features.shape[1], simplex.num_classes)):
            raise ValueError(f"This head is solved from at most {most:,} images. Pass a sample.")
    if count < 2:
        raise ValueError(f"Solving a head needs at least two images; got {count}.")
    targets = simplex.centres(torch.cat(labels)).double()
    weights, offsets = ridge(torch.cat(rows).double(), targets, has_offset=bool(bias_gain))
    widths = [layer.weight[0].numel() for layer in layers]
    with torch.no_grad():
        for layer, part in zip(layers, weights.T.split(widths, dim=1), strict=True):
            layer.weight.copy_(part.reshape(layer.weight.shape).to(layer.weight.dtype))
            if layer.bias is not None:
                layer.bias.copy_((offsets / (bias_gain or 1)).to(layer.bias.dtype))


def ridge(features: Tensor, targets: Tensor, *, has_offset: bool) -> tuple[Tensor, Tensor]:
    """Return ridge regression's weights and offsets, at the least leave-one-out error."""
    feature_mean, target_mean = features.mean(dim=0), targets.mean(dim=0)
    if not has_offset:
        feature_mean, target_mean = torch.zeros_like(feature_mean), torch.zeros_like(target_mean)
    left, singular, right = torch.linalg.svd(features - feature_mean, full_matrices=False)
    targets, squares = targets - target_mean, singular.square()
    projected, left_squares = left.T @ targets, left.square()

    def error(penalty: Tensor) -> float:
        kept = squares / (squares + penalty)
        leverage = left_squares @ kept + (1 / len(features) if has_offset else 0)
        residuals = targets - left @ (kept[:, None] * projected)
        return float((residuals / (1 - leverage)[:, None]).square().sum())

    penalty = min(_PENALTIES * (squares.sum() / features.shape[1]).clamp_min(1e-30), key=error)
    weights = right.T @ ((singular / (squares + penalty))[:, None] * projected)
    return weights, target_mean - feature_mean @ weights


def _features(model: nn.Module, layers: Sequence[Layer], x: Tensor) -> tuple[Tensor, float]:
    """Return the gradient of an output with respect to its weights, and to the biases.

    That is the layer's input, pooled or averaged as the network does with the layer's output.
    """
    calls: list[tuple[Layer, Tensor, Tensor]] = []

    def record(layer: Layer, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        calls.append((layer, inputs[0].detach(), output.detach().requires_grad_()))
        return calls[-1][2].clone()

    device, dtype = placement(model)
    with ExitStack() as stack:
        for context in (torch.inference_mode(False), torch.enable_grad(), exact_fp32()):
            stack.enter_context(context)
        stack.enter_context(in_mode(model, training=False))
        stack.enter_context(frozen(model))
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(record))
        z = model(x.to(device, dtype, copy=True))
        gradients = torch.autograd.grad(z[:, 0].sum(), [output for _, _, output in calls])

    pooled = {layer: torch.zeros(len(x), layer.weight[0].numel()) for layer in layers}
    rebuilt, bias_gain = torch.zeros(z.shape), 0.0
    for (layer, given, _), gradient in zip(calls, gradients, strict=True):
        inputs, coefficients = (part.cpu().float() for part in _by_place(layer, given, gradient))
        features = (coefficients[..., None] * inputs).sum(dim=1)
        pooled[layer] += features
        rebuilt += features @ layer.weight.detach().cpu().float().flatten(1).T
        if layer.bias is not None:
            bias_gain += float(coefficients[0].sum())
            rebuilt += coefficients[0].sum() * layer.bias.detach().cpu()
    z = z.detach().cpu().float()
    if not z.isfinite().all():
        raise ValueError("Cannot solve the head: some of the model's outputs are NaN or infinite.")
    if (rebuilt - z).abs().max() > _TOLERANCE * z.abs().max():
        raise ValueError("Cannot solve the head: the outputs are not linear in its weights.")
    return torch.cat(list(pooled.values()), dim=1), bias_gain


def _by_place(layer: Layer, given: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Return the layer's input at each token or position, and its share in the first output."""
    if isinstance(layer, nn.Linear):
        count = len(given)
        return given.reshape(count, -1, layer.in_features), gradient[..., 0].reshape(count, -1)
    unfold = partial(nn.functional.unfold, dilation=layer.dilation, stride=layer.stride)
    patches = unfold(given, layer.kernel_size, padding=layer.padding)  # type: ignore[arg-type]
    return patches.transpose(1, 2), gradient[:, 0].flatten(1)
