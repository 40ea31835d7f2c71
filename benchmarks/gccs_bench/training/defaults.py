"""The default schedule for the data and the network, and the learning rate over a run.

docs/train.md gives the rules.
"""

import math
from collections.abc import Sequence
from statistics import median
from typing import Any, Literal

import scipy
import torch
from torch import Tensor, nn

from ..data.dataset import Split
from ..data.functions import TorchImages
from ..devices import has_native_bf16
from ..models.networks import BUILT_IN
from ..options.sections import OPTIMIZERS, Schedule

# The default number of epochs shows the network about this many images, within the bounds below.
# More would fit a small data set better, and take longer.
_IMAGES_PRETRAINED, _IMAGES_FROM_SCRATCH = 15_000, 40_000
_LEAST_EPOCHS, _MOST_EPOCHS = 5, 100
_LEAST_EPOCHS_TO_AUGMENT = 7  # A shorter run underfits already.
_LEAST_IMAGES_FOR_MUON = 8000  # Muon saves epochs, which are cheap with fewer images.
# Adam moves each weight by about the learning rate, so that must be in proportion to the weights,
# whose sizes differ tenfold among published networks.
_RATE_OVER_WEIGHTS = 0.004
_SGD_RATE_PRETRAINED = 0.01
_COMPARED_IMAGES, _COMPARED_SIDE, _SIGNIFICANCE = 1000, 16, 0.01


def fitted_schedule(given: Schedule, images: Split, pretrained: nn.Module | None) -> dict[str, Any]:
    """Return values for the options that `given` leaves open."""
    wanted = _IMAGES_FROM_SCRATCH if pretrained is None else _IMAGES_PRETRAINED
    epochs = min(max(round(wanted / len(images)), _LEAST_EPOCHS), _MOST_EPOCHS)
    optimizer = given.optimizer
    suits_muon = pretrained is None and len(images) >= _LEAST_IMAGES_FOR_MUON
    if suits_muon and "optimizer" not in given.model_fields_set:
        optimizer = "muon"
    rate, decay = OPTIMIZERS[optimizer]
    if pretrained is not None:
        rate = fine_tuning_rate(pretrained, optimizer)
    values = {"optimizer": optimizer, "learning_rate": rate, "weight_decay": decay}
    values |= {"epochs": epochs, "batch_size": fitted_batch_size(len(images))}
    if "epochs" in given.model_fields_set:
        epochs = given.epochs
    if "augmentation" not in given.model_fields_set and epochs >= _LEAST_EPOCHS_TO_AUGMENT:
        return values | {"augmentation": safe_augmentation(images)}
    return values


def fitted_batch_size(images: int) -> int:
    return 32 if images < 4000 else 64 if images < 8000 else 128


def fine_tuning_rate(network: nn.Module, optimizer: str) -> float:
    """Return a learning rate for a pretrained network.

    Except for SGD, it is in proportion to the size of the weights.
    """
    if optimizer == "sgd":
        return _SGD_RATE_PRETRAINED
    matrices = [weight.detach().float() for weight in network.parameters() if weight.ndim > 1]
    sizes = [float(weight.square().mean().sqrt()) for weight in matrices if weight.any()]
    rate = _RATE_OVER_WEIGHTS * median(sizes) if sizes else OPTIMIZERS["adamw"][0]
    return float(f"{rate:.2g}")


def safe_augmentation(images: Split) -> Literal["none", "crop", "crop-flip"]:
    """Choose random crops, with flips unless they change an image's class, as for digits.

    Flips count as harmful if nearest-neighbour accuracy is significantly lower on mirrored images.
    """
    if isinstance(images.images, TorchImages) and images.images.is_random:
        return "none"  # The user's own transforms augment them.
    sample = images.sample(_COMPARED_IMAGES)
    if min(sample[:1].tensors()[0].shape[2:]) < _COMPARED_SIDE:
        return "none"  # A shift of one pixel is already a large change.
    pooled = (nn.functional.adaptive_avg_pool2d(x, _COMPARED_SIDE) for x, _ in sample.batches(50))
    x, y = torch.cat(list(pooled)), sample.labels
    plain, mirrored = (y[_nearest_other(view, x)] == y for view in (x, x.flip(3)))
    groups = [torch.ones_like(plain), *(y == label for label in y.unique())]
    for group in groups:  # Only two classes of many may be each other's mirror images.
        lost, won = (int(mask[group].sum()) for mask in (plain & ~mirrored, mirrored & ~plain))
        if scipy.special.bdtr(won, lost + won, 0.5) < _SIGNIFICANCE / len(groups):
            return "crop"
    return "crop-flip"


def _nearest_other(queries: Tensor, images: Tensor) -> Tensor:
    distances = torch.cdist(queries.flatten(1), images.flatten(1))
    return distances.fill_diagonal_(torch.inf).argmin(dim=1)


_LEAST_SIDE_FOR_BF16 = 16  # On smaller images the casts cost more than they save.
# Below this, the usual stride of 32 leaves maps of one pixel. There a CPU's bf16 kernel can put NaN
# in the weights that only ever meet padding.
_LEAST_SIDE_FOR_DEEP_BF16 = 64


def fastest_precision(device: torch.device) -> Literal["fp32", "bf16"]:
    return "bf16" if has_native_bf16(device) else "fp32"


def usual_precision(shape: Sequence[int], device: torch.device, model: str | None) -> str:
    """Return the faster precision for this device, or fp32 if the images are too small."""
    may_shrink_to_a_pixel = device.type == "cpu" and model not in BUILT_IN
    least = _LEAST_SIDE_FOR_DEEP_BF16 if may_shrink_to_a_pixel else _LEAST_SIDE_FOR_BF16
    return fastest_precision(device) if min(shape[1:]) >= least else "fp32"


_WARM_UP_SHARE = 0.1


def rate_factor(progress: float, kind: str = "cosine") -> float:
    """Return the factor on the learning rate when this share of the run is done.

    "cosine" is a linear warm-up and cosine decay to zero. "steps" divides by ten after half and
    after three quarters of the run.
    """
    if kind == "steps":
        return 0.1 ** ((progress >= 1 / 2) + (progress >= 3 / 4))
    if progress < _WARM_UP_SHARE:
        return progress / _WARM_UP_SHARE
    return (1 + math.cos(math.pi * (progress - _WARM_UP_SHARE) / (1 - _WARM_UP_SHARE))) / 2
