"""Making any classifier give logits in both modes, and switching some of its classes off."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn

from gccs_adapters.guard import seeded
from gccs_plugin.torch_guards.modules import in_mode
from gccs_plugin.torch_guards.outputs import logits_in

_SUM_TOLERANCE = 1e-3
_DROPPED_BIAS = -1e4  # This still fits in float16.
_LEAST_GAP = 50  # The logarithm of a float32 probability ends at about −87, so no more shows.


class Logits(nn.Module):
    """Turns a model's outputs into logits, and selects those in `kept` once that is set."""

    kept: Tensor | None

    def __init__(self, model: nn.Module, probe: Tensor, *, keeps_statistics: bool) -> None:
        """With `keeps_statistics`, batch norm stays in eval mode. `probe` may move it otherwise."""
        super().__init__()
        self.model, self.keeps_statistics = model, keeps_statistics
        self.register_buffer("kept", None, persistent=False)
        with torch.no_grad():
            in_training, in_eval = (self.train(mode)._outputs(probe) for mode in (True, False))
        if in_training.shape != in_eval.shape:
            raise ValueError(
                f"it has {in_eval.shape[1]} outputs in eval mode, and {in_training.shape[1]} in "
                "train mode"
            )
        # Some heads, such as Ultralytics', apply their softmax in eval mode alone.
        self._gives_probabilities = {
            True: _are_probabilities(in_training),
            False: _are_probabilities(in_eval),
        }

    def train(self, mode: bool = True) -> Self:
        try:
            super().train(mode)
        except NotImplementedError:  # An exported graph has one mode for good.
            self.training = mode
        for part in self.modules() if self.keeps_statistics else ():
            if getattr(part, "running_mean", None) is not None:
                part.eval()
        return self

    def forward(self, x: Tensor) -> Tensor:
        z = self._outputs(x)
        if self._gives_probabilities[self.training]:
            z = torch.cat([1 - z, z], dim=1) if z.shape[1] == 1 else z
            z = z.clamp_min(torch.finfo(z.dtype).tiny).log()
        elif z.shape[1] == 1:
            z = nn.functional.pad(z, (1, 0))  # Class 0 has a logit of zero.
        return z if self.kept is None else z.index_select(1, self.kept)

    def _outputs(self, x: Tensor) -> Tensor:
        # The images are copied, since a model may normalise in place.
        return logits_in(self.model(x.clone()), self.model).float().reshape(len(x), -1)


def _are_probabilities(z: Tensor) -> bool:
    sums_to_one = z.shape[1] == 1 or ((z.sum(dim=1) - 1).abs() < _SUM_TOLERANCE).all()
    return bool(((z >= 0) & (z <= 1)).all() and sums_to_one)


class DroppedClasses:
    """Switches classes off, with a bias so low that no image can raise their outputs to the top."""

    def __init__(
        self, model: Logits, weights: Mapping[str, Tensor], kept: list[int], probe: Tensor
    ) -> None:
        """Find the last bias by trying each one in `weights`, since their names do not tell."""
        given = _probed(model, probe)
        self._kept = torch.zeros(given.shape[1], dtype=torch.bool, device=given.device)
        self._kept[kept] = True
        for name, weight in weights.items():
            if "bias" in name.rpartition(".")[2] and weight.shape == self._kept.shape:
                self._bias = weight
                if self._switches_them(model, probe, given):
                    return
        raise ValueError(
            "its last layer has no bias that can be trained, with which the other classes could "
            "be switched off. Cut the layer down to your classes, or add images of the others"
        )

    def switch_off(self) -> None:
        self._fill(_DROPPED_BIAS)

    @torch.no_grad()
    def _fill(self, value: float) -> None:
        self._bias.masked_fill_(~self._kept, value)

    def _switches_them(self, model: Logits, probe: Tensor, given: Tensor) -> bool:
        before, kept = self._bias.detach().clone(), self._kept
        self._fill(-_DROPPED_BIAS)
        raised = _probed(model, probe)
        self.switch_off()
        lowered = _probed(model, probe)
        self._bias.detach().copy_(before)
        gap = lowered[:, kept].amax(dim=1) - lowered[:, ~kept].amax(dim=1)
        others, were = (z[:, kept].softmax(dim=1) for z in (lowered, given))
        return bool(
            not kept[raised.argmax(dim=1)].any()
            and (gap > _LEAST_GAP).all()
            and torch.allclose(others, were, atol=_SUM_TOLERANCE)
        )


@torch.no_grad()
def _probed(model: nn.Module, probe: Tensor) -> Tensor:
    with in_mode(model, training=False), seeded(0, probe.device):
        return model(probe)
