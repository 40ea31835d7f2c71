"""The wrapped model: a network together with its normalisation and its class targets."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, fields
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from typing_extensions import override

from ._support.checks import check_number, describe
from ._support.networks import in_mode, logits_in, placement, warn_if_pixels_ignored
from ._support.preprocessing import Normalize, Preprocessing, Statistics
from .backbone import NormalizedNetwork, PixelRangeCheck
from .calibration import ABSTAINED, Calibration
from .heads import find_head
from .loss import GCCSLoss
from .simplex import TARGETS_KEY, Simplex, VoronoiHead
from .solved_head import solve_head

LabelledImages = Iterable[Sequence[Tensor]] | tuple[Tensor, Tensor]

_BATCH_SIZE = 128


def batches_of(data: LabelledImages) -> Iterator[tuple[Tensor, Tensor]]:
    """Return (images, labels) batches from a DataLoader or from one pair of tensors."""
    if isinstance(data, tuple | list) and data and isinstance(data[0], Tensor):
        x, y = _checked_batch(data)
        return zip(x.split(_BATCH_SIZE), y.split(_BATCH_SIZE), strict=True)
    return map(_checked_batch, data)


def _checked_batch(batch: object) -> tuple[Tensor, Tensor]:
    found = describe(batch)
    if isinstance(batch, tuple | list):
        found = " and ".join(map(describe, batch))
        if len(batch) == 2 and all(isinstance(part, Tensor) for part in batch):
            x, y = batch
            if y.ndim == 1 and x.shape[:1] == y.shape:
                return x, y
    raise ValueError(
        "Pass a DataLoader of (images, labels) batches, or one such pair of tensors, "
        f"with one class index for each image; got {found}."
    )


_TARGETS = f"head.{TARGETS_KEY}"
_CALIBRATION = {f"calibration.{field.name}": field.name for field in fields(Calibration)}
SETTINGS_KEYS = (_TARGETS, *_CALIBRATION)  # A state dict's keys besides those of the layers.


class NamedOutputs(dict[str, Tensor]):
    """Holds `logits`, and `loss` if there were labels, both as keys and as attributes."""

    @property
    def logits(self) -> Tensor:
        return self["logits"]

    @property
    def loss(self) -> Tensor | None:
        return self.get("loss")


class GCCSClassifier(NormalizedNetwork):
    """Maps images in [0, 1] to one (N, D) tensor of logits. `wrap` returns one of these.

    Built directly, it uses `backbone` as it is, which must already have D outputs. Any other
    public attribute is the backbone's, such as timm's `get_classifier` or `forward_features`, and
    those methods take images in [0, 1] too. `load_state_dict` also takes the backbone's own keys.

    Attributes:
        normalize: The layer that normalises the images.
        backbone: The network.
        head: The VoronoiHead, which holds the class targets.
        normalization_is_stated: Whether `wrap` was given `normalize`, and did not infer it.
    """

    head: VoronoiHead

    def __init__(
        self,
        backbone: nn.Module,
        simplex: Simplex,
        *,
        normalize: Statistics | Preprocessing | Literal[False] = False,
    ) -> None:
        if not isinstance(normalize, Preprocessing):
            normalize = Preprocessing.given(normalize)
        layer = normalize.layer().to(*placement(backbone)).train(backbone.training)
        super().__init__(layer, backbone)
        # An assignment would replace the backbone's own `head`, where it has one.
        self._modules["head"] = VoronoiHead(simplex).train(backbone.training)
        self.normalization_is_stated = False
        # `save` needs these in order to try the model out and to repeat wrap's change of head.
        self._input_shape: tuple[int, ...] | None = None
        self._surgery: dict[str, Any] | None = None
        self._seen_a_batch = False
        self._check_range = PixelRangeCheck()
        self._calibration: Calibration | None = None

    @property
    def simplex(self) -> Simplex:
        """The class targets."""
        return self.head.simplex

    @property
    def num_classes(self) -> int:
        """D, the number of outputs."""
        return self.simplex.num_classes

    def forward(
        self,
        x: Tensor | None = None,
        # Not keyword-only, since the tracing ONNX exporter passes every default by position.
        pixel_values: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> Any:
        """Return the logits of the images `x`.

        Hugging Face's `Trainer` passes `pixel_values` and `labels` instead. Such a call gets a
        dict with the `logits`, and with the `loss` under `criterion()` if there are labels.
        """
        images = pixel_values if x is None else x
        if images is None or (x is not None and pixel_values is not None):
            raise TypeError("Pass the images once: by position, or as pixel_values.")
        z = self.head(logits_in(self.backbone(self.normalize(images)), self.backbone))
        if not torch.compiler.is_compiling() and _has_plain_values(images):
            self._inspect(images)
        if labels is not None:
            return NamedOutputs(loss=self.criterion()(z, labels), logits=z)
        return z if pixel_values is None else NamedOutputs(logits=z)

    def solve_head(self, data: LabelledImages) -> None:
        """Set the last layer to the one that brings these images nearest to their centres.

        It takes a DataLoader of (images, labels), or one such pair of tensors, and runs the
        network once over them in eval mode. The solution is ridge regression, at the penalty with
        the least leave-one-out error. No other weight changes.
        """
        named = self._surgery["head"] if self._surgery else None
        solve_head(self, find_head(self.backbone, named), self.simplex, batches_of(data))
        self._calibration = None

    def predict(self, x: Tensor, *, abstain: float = 0.0) -> Tensor:
        """Return the index of the nearest centre for each image, computed in eval mode.

        After `calibrate`, the model can answer -1 where it is least sure. `abstain` is the share of
        images like the held-out ones for which it does so.
        """
        if check_number("abstain", abstain, allow_zero=True) >= 1:
            raise ValueError(f"abstain is a share below 1, such as 0.05; got {abstain}.")
        z = self._outputs(x)
        labels = self.head.predict(z)
        if abstain:
            accepted = self._calibrated("abstain").accepted(self.head, z, abstain)
            labels = labels.where(accepted, ABSTAINED)
        return labels.to(x.device)

    def calibrate(self, held_out_data: LabelledImages) -> None:
        """Fit `predict_proba`, `ood_score` and abstention to images that were not trained on.

        It takes a DataLoader of (images, labels), or one such pair of tensors. `forward` does not
        change. Call it again whenever the weights do.
        """
        batches = [(self._outputs(x), y.cpu()) for x, y in batches_of(held_out_data)]
        if not batches:
            raise ValueError("Cannot calibrate: the held-out data has no batches.")
        z, labels = map(torch.cat, zip(*batches, strict=True))
        self._calibration = Calibration.fit(self.head, z, labels)

    def predict_proba(self, x: Tensor) -> Tensor:
        """Return calibrated class probabilities, of shape (N, D). It needs `calibrate` first."""
        calibration = self._calibrated("predict_proba")
        return calibration.probabilities(self.head, self._outputs(x)).float().to(x.device)

    def ood_score(self, x: Tensor) -> Tensor:
        """Return an outlier score for each image, which is higher for stranger ones.

        It is the distance to the nearest centre, divided by the typical distance of the held-out
        images in that class. It needs `calibrate` first.
        """
        calibration = self._calibrated("ood_score")
        return calibration.ood_scores(self.head, self._outputs(x)).float().to(x.device)

    def criterion(self, **options: Any) -> GCCSLoss:
        """Return a GCCSLoss for this model's targets. It takes GCCSLoss's other options."""
        if fixed := sorted(options.keys() & {"target_mean", "target_std"}):
            raise ValueError(f"{fixed[0]} belongs to the model: pass it to wrap instead.")
        loss = GCCSLoss(
            target_mean=self.simplex.target_mean, target_std=self.simplex.target_std, **options
        )
        loss._check_num_classes(self.num_classes)
        return loss

    def __prepare_scriptable__(self) -> NormalizedNetwork:
        """Give `torch.jit.script` the same function without the parts that it cannot compile."""
        return NormalizedNetwork(self.normalize, self.backbone)

    @override
    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if self._calibration is not None:
            numbers = asdict(self._calibration)
            for key, name in _CALIBRATION.items():
                state[prefix + key] = torch.tensor(numbers[name], dtype=torch.float64, device="cpu")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Take the normalisation and the calibration from the state dict, where it has them."""
        stored: nn.Module | None = Normalize.stored_in(state, f"{prefix}normalize.")
        if self._is_plain(state, prefix):
            stored, self._calibration = None, None
        elif prefix + _TARGETS in state:
            # The state dict is whole, so whatever it lacks is meant to be absent.
            stored = stored or nn.Identity()
            numbers = {
                name: state.pop(prefix + key).tolist()
                for key, name in _CALIBRATION.items()
                if prefix + key in state
            }
            self._calibration = Calibration(**numbers) if numbers else None
        if stored is not None and _shapes(stored) != _shapes(self.normalize):
            self.normalize = stored.to(*placement(self.backbone)).train(self.training)
        super()._load_from_state_dict(state, prefix, *rest)

    @torch.no_grad()
    def _outputs(self, x: Tensor) -> Tensor:
        """Return the outputs in eval mode, on the CPU because some accelerators lack float64."""
        with in_mode(self, training=False):
            return self(x.to(placement(self)[0])).cpu().double()

    def _calibrated(self, use: str) -> Calibration:
        if self._calibration is None:
            raise RuntimeError(
                f"{use} needs calibration. Call model.calibrate(held_out_data) first, with images "
                "that the model was not trained on."
            )
        return self._calibration

    def _inspect(self, x: Tensor) -> None:
        """Warn about pixels that the network ignores, and about images that are normalised."""
        if not self._seen_a_batch:
            self._seen_a_batch = True
            shape = tuple(x.shape[1:])
            if x.ndim == 4 and shape != self._input_shape:
                warn_if_pixels_ignored(self.backbone, shape[1:])
            self._input_shape = shape
        if isinstance(self.normalize, Normalize):
            # The audit watches a model's comparisons, and must not take this one for a router's.
            with torch._C.DisableTorchFunction():
                self._check_range(x)


def _has_plain_values(x: Tensor) -> bool:
    """Return whether Python can branch on `x`, which it cannot under a tracer or a transform."""
    is_traced = torch.jit.is_tracing() or is_in_torch_dispatch_mode()
    return not (is_traced or x.is_meta or torch._C._are_functorch_transforms_active())


def _shapes(layer: nn.Module) -> list[torch.Size]:
    return [buffer.shape for buffer in layer.buffers()]
