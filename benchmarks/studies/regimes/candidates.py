"""`gccs` with more objectives: uses of GCCS's per-class statistics, and controls for them."""

import sys

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from gccs_bench.cli import main
from gccs_bench.defenses import PARTS, Context, Criterion, Objective, Setting
from gccs_plugin import GCCSLoss
from gccs_plugin.common.defaults import DEFAULT_MEAN

_POWER = Setting("power", (0.1, 0.2, 0.35, 0.5), 0.2)


def _rarity(context: Context, power: float) -> Tensor:
    """For each class, with a geometric mean of 1."""
    assert context.class_counts is not None
    logs = context.class_counts.clamp_min(1).log()
    return (power * (logs.mean() - logs)).exp()


@PARTS.add
class Weighted(Objective):
    """Rare classes count for more, which makes up for the batches that lack them."""

    name, title, setting, keeps_head = "gccs-weighted", "GCCS, weighted", _POWER, False

    def criterion(self, context: Context) -> Criterion:
        return GCCSLoss(weight=_rarity(context, self.value))


@PARTS.add
class Spread(Objective):
    """Rare classes get narrower targets."""

    name, title, setting, keeps_head = "gccs-spread", "GCCS, own spreads", _POWER, False

    def criterion(self, context: Context) -> Criterion:
        loss, narrowing = GCCSLoss(), _rarity(context, self.value)

        def scaled(z: Tensor, y: Tensor) -> Tensor:
            centres = DEFAULT_MEAN * one_hot(y, z.shape[1])
            return loss(centres + (z - centres) * narrowing[y, None], y)

        return scaled


@PARTS.add
class Reach(Objective):
    """Rare classes get centres further out, and so wider margins."""

    name, title, setting, keeps_head = "gccs-reach", "GCCS, own centres", _POWER, False

    def criterion(self, context: Context) -> Criterion:
        loss, further = GCCSLoss(), DEFAULT_MEAN * (_rarity(context, self.value) - 1)
        return lambda z, y: loss(z - one_hot(y, z.shape[1]) * further, y)


@PARTS.add
class Running(Objective):
    """A class that a batch is short of has its latest outputs added to its statistics.

    One that the batch lacks altogether gives no gradient, whatever is remembered of it.
    """

    name, title, keeps_head = "gccs-running", "GCCS, running statistics", False
    setting = Setting("samples", (4, 8, 16, 32), 8, allow_zero=False)

    def criterion(self, context: Context) -> Criterion:
        loss, least = GCCSLoss(), round(self.value)
        latest: dict[int, Tensor] = {}

        def topped_up(z: Tensor, y: Tensor) -> Tensor:
            outputs, labels = [], []
            for label in y.unique().tolist():
                new = z[y == label]
                old = latest.get(label, z[:0].detach())[: max(0, least - len(new))]
                latest[label] = torch.cat([new.detach(), old])
                # The old outputs have no gradient, so the new ones pull for them too.
                pulling = new.detach().lerp(new, len(latest[label]) / len(new))
                outputs += [pulling, old]
                labels += [label] * len(latest[label])
            return loss(torch.cat(outputs), y.new_tensor(labels))

        return topped_up


@PARTS.add
class SquaredDistanceByClass(Objective):
    """The control: squared distance to GCCS's centres, averaged within each class as GCCS is."""

    name, title, keeps_head = "mmc-by-class", "MMC, by class", False
    setting = Setting("mean", (3.5, 5, 7, 10), 7)

    def criterion(self, context: Context) -> Criterion:
        def loss(z: Tensor, y: Tensor) -> Tensor:
            own = one_hot(y, z.shape[1]).float()
            shares = 1 / (own @ own.sum(dim=0))
            distances = (z - self.value * own).square().sum(dim=1)
            return (shares * distances).sum() / shares.sum() / (2 * self.value)

        return loss


@PARTS.add
class LogitAdjusted(Objective):
    """The baseline's like freedom: balanced softmax with a strength, as in Menon et al. (2021)."""

    name, title = "logit-adjusted", "Logit adjustment"
    setting = Setting("τ", (0.75, 1, 1.25, 1.5), 1)

    def criterion(self, context: Context) -> Criterion:
        shift = _rarity(context, self.value).log()
        return lambda z, y: cross_entropy(z - shift, y)


@PARTS.add
class Reweighted(Objective):
    """Another: class weights, with the counts that they leave unbalanced added to the logits."""

    name, title = "reweighted", "Reweighted balanced softmax"
    setting = Setting("power", (0.25, 0.5, 0.75, 1), 0.5, most=1)

    def criterion(self, context: Context) -> Criterion:
        weights, shift = _rarity(context, self.value), _rarity(context, 1 - self.value).log()
        return lambda z, y: cross_entropy(z - shift, y, weights)


if __name__ == "__main__":
    sys.exit(main())
