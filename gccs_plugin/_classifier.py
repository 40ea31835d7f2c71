"""A network together with its normalisation and its class targets."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from ._inputs import Normalize, Statistics, warn_if_already_scaled, warn_if_pixels_ignored
from ._loss import GCCSLoss
from ._modules import in_mode, placement
from ._simplex import Simplex, VoronoiHead


class GCCSClassifier(nn.Module):
    """What `wrap` returns: images in [0, 1] go in, and one (N, D) tensor of logits comes out.

    Built directly, it uses `backbone` as it is, which must already have D outputs.
    """

    def __init__(
        self,
        backbone: nn.Module,
        simplex: Simplex,
        *,
        normalize: Statistics | Literal[False] = False,
    ) -> None:
        super().__init__()
        scaling = nn.Identity() if normalize is False else Normalize(normalize)
        self.normalize = scaling.to(*placement(backbone)).train(backbone.training)
        self.backbone = backbone
        self.head = VoronoiHead(simplex).train(backbone.training)
        self.training = backbone.training
        # What `save` needs in order to try the model out and to repeat wrap's surgery.
        self._input_shape: tuple[int, ...] | None = None
        self._surgery: dict[str, Any] | None = None
        self._seen_a_batch = False

    @property
    def simplex(self) -> Simplex:
        return self.head.simplex

    @property
    def num_classes(self) -> int:
        return self.simplex.num_classes

    def forward(self, x: Tensor) -> Tensor:
        z = self.head(self.backbone(self.normalize(x)))
        if not torch.compiler.is_compiling() and not self._seen_a_batch:
            self._inspect_first_batch(x)
        return z

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        """The nearest centre's index for each image, computed in eval mode."""
        with in_mode(self, training=False):
            return self.head.predict(self(x))

    def criterion(self, **options: Any) -> GCCSLoss:
        """A GCCSLoss for this model's targets. It takes GCCSLoss's other options."""
        if fixed := sorted(options.keys() & {"target_mean", "target_std"}):
            raise ValueError(f"{fixed[0]} belongs to the model: pass it to wrap instead.")
        loss = GCCSLoss(
            target_mean=self.simplex.target_mean, target_std=self.simplex.target_std, **options
        )
        loss._check_num_classes(self.num_classes)
        return loss

    def _inspect_first_batch(self, x: Tensor) -> None:
        if torch.jit.is_tracing() or x.is_meta or torch._C._functorch.is_batchedtensor(x):
            return  # These have no values to branch on.
        self._seen_a_batch = True
        shape = tuple(x.shape[1:])
        if x.ndim == 4 and shape != self._input_shape:
            warn_if_pixels_ignored(self.backbone, shape[1:])
        self._input_shape = shape
        if isinstance(self.normalize, Normalize):
            warn_if_already_scaled(x)
