"""Decide which of a file's extra keys no prediction depends on.

Any other extra key may belong to another network, and so must not be ignored.
"""

import re

import torch
from torch import Tensor, nn

_NAMED = 5
# The profilers thop and torchstat leave these buffers behind, and AveragedModel leaves a count.
_RECORDS = re.compile(
    r"total_(ops|params)|(in|out)put_shape|parameter_quantity|inference_memory|MAdd|Memory|Flops"
    r"|duration|n_averaged|num_batches_tracked"
)


def _words(*patterns: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({'|'.join(patterns)})(e?s)?(?![a-z])", re.IGNORECASE)


_COUNT = _words("count(er)?|total|op|flop|mac|madd|param|step|epoch|iter(ation)?|update|call|seen")
_QUANTISER = _words("bit|bitwidth|nbit|level|zero_point")
_TRAINING = _words(
    "criterion|loss|metric|acc(uracy)?|optimi[sz]er|scheduler", "(class|pos)_weight|queue"
)
_SETTING = _words("best|score|lr|learning_rate|decay|momentum|temperature|version|time")


def is_record(key: str) -> bool:
    """Return whether the key's name alone shows that it is a counter or a profiler's result."""
    return bool(_RECORDS.fullmatch(key.rpartition(".")[2]))


def is_layer(key: str, tensor: Tensor) -> bool:
    """Return whether this is the weight of a linear or a convolutional layer."""
    return key.rpartition(".")[2] == "weight" and tensor.ndim > 1


def is_unread(key: str, tensor: Tensor, network: nn.Module) -> bool:
    """Return whether the network can do without `key`, which its state dict lacks.

    Any prefix, such as Lightning's `model.`, must have been removed from the key.
    """
    owner, _, name = key.rpartition(".")
    top = key.partition(".")[0]
    if is_record(key):
        return True
    if tensor.is_meta or tensor.is_quantized:
        return False
    computed = dict(network.named_buffers(remove_duplicate=False)).get(key)
    if computed is not None:  # Older releases of a network's library saved such tables.
        built, stored = computed.flatten().float(), tensor.flatten().float()
        return built.shape == stored.shape and torch.allclose(built, stored, 1e-2, 1e-4)
    is_for_training = top not in dict(network.named_children()) and _TRAINING.search(top)
    # A loss with a layer in it, such as ArcFace, is the model's real head.
    if is_for_training and not is_layer(key, tensor):
        return True
    if tensor.numel() != 1 or _QUANTISER.search(name):
        return False
    # One number can be a weight too, such as PReLU's slope or the power of GeM pooling.
    if not tensor.is_floating_point() or (_COUNT.search(name) and float(tensor).is_integer()):
        return True
    return not owner and bool(_SETTING.search(name))


def passed_over(keys: list[str]) -> list[str]:
    """Return a note that lists the ignored keys. A name that many layers share appears once."""
    by_name: dict[str, list[str]] = {}
    for key in keys:
        by_name.setdefault(key.rpartition(".")[2], []).append(key)
    listed = [
        f"{name} ({len(group)} times)" if len(group) > _NAMED else ", ".join(group)
        for name, group in by_name.items()
    ]
    return [f"Passed over, as the network never reads them: {', '.join(listed)}."] if keys else []


def some(names: list[str]) -> str:
    """Return the first few names, and the number of the others."""
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more
