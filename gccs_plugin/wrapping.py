"""Turning any classifier into a GCCS classifier."""

import copy
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ._support.checks import check_count, describe
from ._support.networks import (
    in_mode,
    is_timm,
    is_torchvision,
    likely_shape,
    logits_in,
    placement,
    warn_if_pixels_ignored,
)
from ._support.pipelines import own_preprocessing
from ._support.preprocessing import Preprocessing, Statistics
from .classifier import GCCSClassifier
from .heads import Layer, find_head, hugging_face_model, remove_extra_outputs
from .simplex import DEFAULT_MEAN, DEFAULT_STD, Simplex

# Outputs that start small reach their centres sooner than outputs that start as noise.
_HEAD_INITIAL_SCALE = 0.1


def wrap(
    backbone: nn.Module,
    num_classes: int,
    *,
    target_mean: float = DEFAULT_MEAN,
    target_std: float = DEFAULT_STD,
    normalize: Statistics | Preprocessing | Literal[False] | None = None,
    keep_head: bool | None = None,
    head: str | None = None,
    feature_width: int | None = None,
    input_shape: Sequence[int] | None = None,
) -> GCCSClassifier:
    """Return a copy of `backbone` with a head for GCCS. The original is not changed.

    A head that already has `num_classes` outputs is kept, so a trained model predicts as it did.
    The device, the dtype, each module's mode and frozen parameters are kept too. Auxiliary heads
    and a final softmax module are removed. Build the optimiser after wrapping. The model warns
    when a patch size ignores part of the image, which flatters robustness, and when a batch looks
    normalised already.

    Args:
        backbone: A timm, torchvision or Hugging Face classifier, or a network of one's own.
        num_classes: The number of classes, and so of outputs.
        target_mean: A centre's distance from the origin.
        target_std: The standard deviation of each class's target.
        normalize: `(mean, std)` or False. It happens inside the model, so take it out of your
            data pipeline. By default, it matches the network's own pipeline: timm's, a Hugging Face
            image processor's, or, for a trained torchvision network, that of the published weights.
            That holds inside an adapter too, unless the module around it scales the pixels itself.
            If you trained the network with other statistics or with none, say so here.
        keep_head: False always starts from a new head. True insists on the existing head, and
            raises an error if it does not have `num_classes` outputs.
        head: The name of the layer to replace, where following the output back through `forward`
            does not find it.
        feature_width: For a network with no head: the width of the features that it returns.
        input_shape: (C, H, W) of one image, to try the model out at once.
    """
    if not isinstance(backbone, nn.Module):
        raise TypeError(
            f"wrap takes a torch.nn.Module, such as timm.create_model(...); got {backbone!r}."
        )
    if isinstance(backbone, GCCSClassifier):
        raise ValueError("This model is wrapped already. To wrap it anew, pass model.backbone.")
    simplex = Simplex(num_classes, target_mean=target_mean, target_std=target_std)
    if feature_width is not None:
        feature_width = check_count("feature_width", feature_width)
        if head is not None:
            raise ValueError(
                "Pass head= to replace a layer or feature_width= to add one, not both."
            )
    shape = None if input_shape is None else tuple(int(side) for side in input_shape)
    steps = (own_preprocessing(backbone, shape) or False) if normalize is None else normalize

    network = with_head(
        backbone, simplex.num_classes, keep_head=keep_head, head=head, feature_width=feature_width
    )
    model = GCCSClassifier(network, simplex, normalize=steps)
    model._surgery = {"head": head, "feature_width": feature_width}
    model.normalization_is_stated = normalize is not None
    if (
        shape is not None
        or is_timm(backbone)
        or is_torchvision(backbone)
        or hugging_face_model(backbone)
    ):
        _try_out(model, shape or likely_shape(backbone), must_run=shape is not None)
    return model


def with_head(
    backbone: nn.Module,
    num_classes: int,
    *,
    keep_head: bool | None = False,
    head: str | None = None,
    feature_width: int | None = None,
) -> nn.Module:
    """Return a copy of `backbone` whose output is one tensor of `num_classes` logits."""
    # The outer module lets a bare Linear be replaced like any other layer.
    holder = nn.Sequential(copy.deepcopy(backbone))
    network = holder[0]
    remove_extra_outputs(network)
    layers = [] if feature_width else find_head(network, head)
    if any(isinstance(layer, nn.modules.lazy.LazyModuleMixin) for layer in layers):
        raise ValueError("The head is a lazy layer. Run one batch through the network first.")
    widths = sorted({layer.weight.shape[0] for layer in layers})
    if keep_head is not False and widths == [num_classes]:
        return network
    if keep_head:
        found = f"one with {widths[0]}" if widths else "none"
        raise ValueError(
            f"keep_head=True needs a head with {num_classes} outputs; the backbone has {found}."
        )
    if not layers:
        return _with_added_head(network, feature_width or _timm_width(network), num_classes)

    replacements: dict[nn.Module, Layer] = {layer: _resized(layer, num_classes) for layer in layers}
    for name, part in list(holder.named_modules(remove_duplicate=False)):
        if part in replacements:
            holder.set_submodule(name, replacements[part])
    if is_timm(network):
        network.num_classes = num_classes  # type: ignore[assignment]
    if inner := hugging_face_model(network):
        config: Any = inner.config
        config.id2label = {index: f"LABEL_{index}" for index in range(num_classes)}
        config.label2id = {label: index for index, label in config.id2label.items()}
        inner.num_labels = num_classes  # type: ignore[assignment]
    return holder[0]


def _resized(old: Layer, num_classes: int) -> Layer:
    device, dtype = placement(old)
    bias = old.bias is not None
    new: Layer
    if isinstance(old, nn.Linear):
        new = nn.Linear(old.in_features, num_classes, bias=bias)
    else:
        geometry = (old.kernel_size, old.stride, old.padding, old.dilation)
        new = nn.Conv2d(old.in_channels, num_classes, *geometry, bias=bias)  # type: ignore[arg-type]
    return _made_small(new).to(device, dtype).train(old.training)


def _with_added_head(network: nn.Module, width: int, num_classes: int) -> nn.Module:
    layer = _made_small(nn.Linear(width, num_classes)).to(*placement(network))
    joined = nn.Sequential(OrderedDict(features=network, head=layer.train(network.training)))
    joined.training = network.training
    return joined


@torch.no_grad()
def _made_small(layer: Layer) -> Layer:
    layer.weight.mul_(_HEAD_INITIAL_SCALE)
    if layer.bias is not None:
        layer.bias.zero_()
    return layer


def _timm_width(network: nn.Module) -> int:
    """Measure the width of a headless model's features, which is not always `num_features`."""
    advice = "Pass feature_width=, the width of its pooled features."
    shape = likely_shape(network)
    try:
        features = _run_blank(network, shape)
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"The model has no head and fails on a {shape} image. {advice}") from error
    if not isinstance(features, Tensor) or features.ndim != 2:
        raise ValueError(
            f"The model has no head and returns {describe(features)}, not (N, width) features. "
            "Build it with pooling: global_pool must not be ''."
        )
    return features.shape[1]


def _try_out(model: GCCSClassifier, shape: tuple[int, ...], *, must_run: bool) -> None:
    """Report a wrong output or ignored pixels now, not in the middle of training."""
    try:
        output = _run_blank(nn.Sequential(model.normalize, model.backbone), shape)
    except (RuntimeError, AssertionError) as error:
        if must_run:
            raise ValueError(f"The wrapped model fails on input_shape={shape}: {error}") from error
        return  # The shape was only a guess. The first batch gets the same checks.
    model.head(logits_in(output, model.backbone))
    model._input_shape = shape
    if len(shape) == 3:
        warn_if_pixels_ignored(model.backbone, shape[1:])


def _run_blank(network: nn.Module, shape: tuple[int, ...]) -> object:
    device, dtype = placement(network)
    with torch.no_grad(), in_mode(network, training=False):
        return network(torch.zeros(1, *shape, device=device, dtype=dtype))
