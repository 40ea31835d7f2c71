"""The network inside a wrapped model: normalising its input, and passing on its interface."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ._support.networks import likely_shape

_PREFIX = "backbone."


class NormalizedNetwork(nn.Module):
    """Normalises images in [0, 1] and passes them to `backbone`.

    Any public attribute that it lacks is the backbone's, so that scripts and timm's tools can
    treat it as they treated the backbone. Two things differ and are translated on the way: its
    images are not yet normalised, and the names of its parameters start with "backbone.".
    """

    def __init__(self, normalize: nn.Module, backbone: nn.Module) -> None:
        super().__init__()
        self.normalize = normalize
        self.backbone = backbone
        self.training = backbone.training

    def forward(self, x: Tensor) -> Tensor:
        return self.backbone(self.normalize(x))

    def __getattr__(self, name: str) -> Any:
        if not self._is_the_backbones(name):
            return super().__getattr__(name)
        value = getattr(self.backbone, name)
        if name in ("pretrained_cfg", "default_cfg"):
            return self._config_for_pixels(value)
        # The features that `forward_head` takes can have the shape of images by chance.
        if inspect.ismethod(value) and name != "forward_head":
            return partial(self._call_with_pixels, value)
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        # Otherwise `model.fc = nn.Linear(...)` would add a layer that is never called.
        if self._is_the_backbones(name):
            setattr(self.backbone, name, value)
        else:
            super().__setattr__(name, value)

    def _is_the_backbones(self, name: str) -> bool:
        children = vars(self).get("_modules", {})
        if name.startswith("_") or name in children or name in vars(self):
            return False
        return not hasattr(type(self), name) and hasattr(children.get("backbone"), name)

    def _config_for_pixels(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return timm's config with a mean of 0 and a std of 1, which leave pixels in [0, 1]."""
        channels = likely_shape(self.backbone)[0]
        return {**config, "mean": (0.0,) * channels, "std": (1.0,) * channels}

    def _call_with_pixels(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call a method of the backbone, after normalising any batch of images that it is given."""

        def normalized(value: object) -> object:
            is_batch = isinstance(value, Tensor) and value.ndim == 4
            if is_batch and value.shape[1] == likely_shape(self.backbone)[0]:  # type: ignore[attr-defined]
                return self.normalize(value)
            return value

        options = {name: normalized(value) for name, value in options.items()}
        return method(*map(normalized, arguments), **options)

    @torch.jit.ignore
    def no_weight_decay(self) -> set[str]:
        """Return the names of the parameters that timm's optimisers exempt from weight decay."""
        exempt: set[str] = getattr(self.backbone, "no_weight_decay", set)()
        return {_PREFIX + name for name in exempt}

    @torch.jit.ignore
    def group_matcher(self, coarse: bool = False) -> Callable[[str], int]:  # noqa: FBT001, FBT002
        """Return a function from a parameter's name to its layer, for timm's layer decay."""
        from timm.models import group_parameters
        from timm.optim import auto_group_layers

        backbone: Any = self.backbone
        if hasattr(backbone, "group_matcher"):
            layers = group_parameters(backbone, backbone.group_matcher(coarse), reverse=True)
        else:
            layers = auto_group_layers(backbone)
        # timm also asks about the modules that hold the parameters.
        layers |= {name.rpartition(".")[0]: layer for name, layer in layers.items()}
        last = max(layers.values())
        return lambda name: layers.get(name.removeprefix(_PREFIX), last)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        if self._is_plain(state, prefix):
            self._move_under_backbone(state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)

    def _is_plain(self, state: dict[str, Any], prefix: str) -> bool:
        """Return whether a state dict has the unwrapped network's keys, and not the wrapper's."""
        # The keys are counted because the network may have a `backbone` of its own.
        names = self.backbone.state_dict(keep_vars=True)
        plain = sum(prefix + name in state for name in names)
        return plain > sum(prefix + _PREFIX + name in state for name in names)

    def _move_under_backbone(self, state: dict[str, Any], prefix: str) -> None:
        """Rename a plain network's keys in place. The model keeps the normalisation that it has."""
        plain = {
            key[len(prefix) :]: state.pop(key) for key in list(state) if key.startswith(prefix)
        }
        for name, tensor in plain.items():
            # `wrap` has set auxiliary heads to None, so their weights have no place.
            if getattr(self.backbone, name.partition(".")[0], True) is not None:
                state[prefix + _PREFIX + name] = tensor
        state.update(self.normalize.state_dict(prefix=f"{prefix}normalize."))
        # Some layers, such as MNASNet's, look up the version of their weights by their own name.
        versions = getattr(state, "_metadata", {})
        for name, version in list(versions.items()):
            versions.setdefault(f"{_PREFIX}{name}".rstrip("."), version)


# The slack admits noise augmentation, and attacks that step outside [0, 1] before they clip.
_SLACK = 0.5
# Random erasing fills a few percent of a batch with Gaussian noise, which is no mistake.
_TOLERATED_SHARE = 0.05
_CALLS_BETWEEN_READINGS = 50


class PixelRangeCheck:
    """Warns once when a batch lies far outside [0, 1].

    Reading a result from an accelerator makes the host wait. So every batch is checked on the
    device, but the host reads only at the first call and then at intervals. The warning may
    therefore come late.
    """

    def __init__(self) -> None:
        self._has_warned = False
        self._calls = 0
        self._verdicts: dict[torch.device, Tensor] = {}  # Whether any batch there was outside.

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Copy as a fresh check, since a copy of the model may live on another device."""
        return type(self), ()

    def __call__(self, x: Tensor) -> None:
        if self._has_warned or not x.numel() or not self._is_outside(x.detach()):
            return
        self._has_warned = True
        warnings.warn(
            "The model normalises its own input and expects images in [0, 1], but it was given "
            "values far outside that range. Remove the normalisation from the data pipeline or "
            "the attack, or wrap with normalize=False.",
            stacklevel=3,
        )

    def _is_outside(self, x: Tensor) -> bool:
        if x.is_cpu:
            # The extremes are much quicker to find than the share, and they settle most batches.
            return bool(x.amin() < -_SLACK or x.amax() > 1 + _SLACK) and bool(_many_outside(x))
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        self._verdicts[x.device] = _many_outside(x) | self._verdicts.get(x.device, False)
        self._calls += 1
        return self._calls % _CALLS_BETWEEN_READINGS == 1 and bool(self._verdicts[x.device])


def _many_outside(x: Tensor) -> Tensor:
    return ((x - 0.5).abs() > 0.5 + _SLACK).sum() > _TOLERATED_SHARE * x.numel()
