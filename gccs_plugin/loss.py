"""The GCCS loss, with its labels and its batch statistics. docs/method.md has the equations."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ._support.checks import check_choice, check_class_indices, check_number, describe
from ._support.devices import assert_later, to_device
from .simplex import DEFAULT_MEAN, DEFAULT_STD, MANY_CLASSES

# Variances are at least this share of the target's, which keeps their logarithms finite.
VARIANCE_FLOOR = 1e-3


class ClassGroups:
    """Groups a batch's samples by class, into at most min(N, D) slots."""

    def __init__(self, classes: Tensor, counted: Tensor, num_classes: int) -> None:
        """Group the samples. `counted` is 1 for one that takes part, and 0 for an ignored one."""
        size = len(classes)
        if num_classes <= size:
            self.slots = classes
            self.classes = torch.arange(num_classes, device=classes.device)
        else:
            # A class borrows the position of its first sample.
            positions = torch.arange(size, device=classes.device)
            first = classes.new_full((num_classes,), size)
            self.slots = first.scatter_reduce(0, classes, positions, "amin")[classes]
            self.classes = classes
        self.counts = counted.new_zeros(len(self.classes)).index_add(0, self.slots, counted)
        self.shares = counted / self.counts.clamp_min(1)[self.slots]

    def mean(self, values: Tensor) -> Tensor:
        """Average (N, K) values within each slot; an empty slot gets zeros."""
        total = values.new_zeros(len(self.classes), values.shape[1])
        return total.index_add(0, self.slots, values * self.shares[:, None])

    def centred(self, values: Tensor) -> Tensor:
        return values - self.mean(values).index_select(0, self.slots)

    def covariance_eigenvalues(self, centred: Tensor) -> Tensor:
        """Return the eigenvalues of each slot's covariance matrix.

        They are computed on the CPU, since a GPU's solver makes the host wait too and MPS has no
        float64.
        """
        slot_numbers = torch.arange(len(self.classes), device=centred.device)
        membership = ((slot_numbers[:, None] == self.slots) * self.shares).cpu()
        # float32 cannot resolve the floor beside the large eigenvalues of early training, and
        # the solver raises on the infinities that a mixed-precision step may produce.
        rows = centred.cpu().double().nan_to_num(0.0, 0.0, 0.0)
        covariances = (membership[:, None, :] * rows.T) @ rows
        return torch.linalg.eigvalsh(covariances).to(centred.dtype).to(centred.device)


# This is wide enough for probabilities that were rounded to bfloat16.
_SUM_TOLERANCE = 0.02
_NOT_PROBABILITIES = (
    "Each row of soft labels must be non-negative and sum to 1. A sample has one centre, so "
    "multi-label targets have no meaning for GCCSLoss."
)


def check_batch(z: Tensor, labels: Tensor, ignore_index: int) -> None:
    """Raise a ValueError unless `z` and `labels` are a batch that the loss can take."""
    if not isinstance(z, Tensor) or z.ndim != 2 or not z.is_floating_point():
        raise ValueError(
            f"GCCSLoss takes one float (N, D) tensor of outputs; got {describe(z)}. Its statistics "
            "are per class over a batch, so reshape per-pixel outputs to one row for each pixel."
        )
    size, classes = z.shape
    if size == 0:
        raise ValueError("The batch is empty: GCCSLoss needs at least one sample.")
    if classes < 2:
        raise ValueError(f"GCCSLoss needs at least 2 classes, one output each; got {classes}.")
    if not isinstance(labels, Tensor) or labels.shape not in ((size,), (size, classes)):
        raise ValueError(
            f"Labels must be a tensor of {size} class indices or of {size}×{classes} "
            f"probabilities; got {describe(labels)}."
        )
    if labels.ndim == 1 and (labels.is_floating_point() or labels.dtype == torch.bool):
        raise ValueError(f"Labels must be integer class indices; got {labels.dtype}.")
    if torch.compiler.is_compiling():
        return  # Branching on values would break the graph; `to_probabilities` covers this.
    if not labels.is_cpu:
        outside = f"Labels must be class indices from 0 to {classes - 1}."
        message = outside if labels.ndim == 1 else _NOT_PROBABILITIES
        assert_later(_are_valid(labels, classes, ignore_index), message)
    elif labels.ndim == 1:
        check_class_indices(labels[labels.long() != ignore_index], classes)
    elif not _are_valid(labels, classes, ignore_index).all():
        raise ValueError(_NOT_PROBABILITIES)


def to_probabilities(z: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    """Return a row of class probabilities for each label: zeros if ignored, NaN if invalid."""
    rows = labels
    if labels.ndim == 1:
        column = labels.long()[:, None]
        rows = (column == torch.arange(z.shape[1], device=z.device)) & (column != ignore_index)
    valid = _are_valid(labels, z.shape[1], ignore_index)
    return rows.to(z.dtype).masked_fill(~valid[:, None], torch.nan)


def _are_valid(labels: Tensor, classes: int, ignore_index: int) -> Tensor:
    if labels.ndim == 1:
        indices = labels.long()
        return (indices == ignore_index) | ((indices >= 0) & (indices < classes))
    total = labels.sum(dim=1, dtype=torch.float32)
    return (labels.amin(dim=1) >= 0) & ((total - 1).abs() <= _SUM_TOLERANCE)


def pool_rows(rows: Tensor) -> Tensor:
    """Return every rank's rows, in rank order. Ranks may hold different numbers of them.

    The local rows keep their gradient, times the number of ranks: DistributedDataParallel
    averages the ranks' gradients, where the joint loss needs their sum.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return rows
    ranks = dist.get_world_size()
    counts = (torch.arange(ranks, device=rows.device) == dist.get_rank()) * len(rows)
    dist.all_reduce(counts)
    sizes = counts.tolist()

    fixed = rows.detach()
    padded = fixed.new_zeros(max(sizes), *rows.shape[1:])
    padded[: len(rows)] = fixed
    parts = [torch.empty_like(padded) for _ in range(ranks)]
    dist.all_gather(parts, padded)
    parts = [part[:size] for part, size in zip(parts, sizes, strict=True)]
    parts[dist.get_rank()] = fixed + ranks * (rows - fixed)
    return torch.cat(parts)


MAX_FULL_COVARIANCE_CLASSES = 128

_REDUCTIONS = ("mean", "sum", "none")
_SAMPLES_FOR_VARIANCE = 2
_SAMPLES_FOR_KURTOSIS = 4  # The kurtosis of 2 or 3 samples is a constant.


class GCCSLoss(nn.CrossEntropyLoss):
    """Pulls each class's outputs to its target Gaussian (Ali et al. 2020).

    It stands where `nn.CrossEntropyLoss` stood, on a wrapped model or on any network that returns
    logits. It is a subclass of that loss, since toolkits choose the form of the labels by that.
    Unlike cross-entropy, it balances the classes of each batch unless `weight` is given.

    It takes soft labels such as those of timm's Mixup. Model and loss work under autocast,
    channels-last, `torch.compile(fullgraph=True)` and `torch.export`. A bad label is an error on a
    CPU. On an accelerator it gives a device-side assert and a NaN loss, and under `torch.compile`
    the NaN alone.

    Args:
        target_mean: A centre's distance from the origin.
        target_std: The standard deviation of each target.
        target: "round" is the published Gaussian. "narrow" is narrow towards the nearest other
            classes and wide elsewhere, which keeps up with cross-entropy on many classes. "auto" is
            "narrow" from 30 classes, unless `rescale` is off or `cross_entropy` is set.
        kurtosis_weight: Weight of the kurtosis term.
        kurtosis: "signed" is the published K - 3; "absolute" is |K - 3|.
        covariance: "diagonal", or "full" for up to 128 classes.
        cross_entropy: Weight of an added cross-entropy term, which is not in the paper.
        reduction: "mean", "sum" or "none", over the samples, as for cross-entropy. A sample's
            loss includes its weight, and its share of its class's variance and kurtosis terms.
        rescale: Give the gradient the size of cross-entropy's. With `reduction="sum"`,
            False is the published formula, which adds up the classes and not the samples.
        weight: The weight of a sample of each class, as for cross-entropy. It replaces the
            balancing, so all ones make every sample count the same.
        ignore_index: A label whose samples take no part.
        label_smoothing: Moves each sample's centre towards the middle of the simplex.
        pool_ranks: Take the statistics over the batches of all distributed ranks. Every rank must
            then call the loss in each step.
    """

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        target_mean: float = DEFAULT_MEAN,
        target_std: float = DEFAULT_STD,
        target: str = "auto",
        kurtosis_weight: float = 0.2,
        kurtosis: str = "signed",
        covariance: str = "diagonal",
        cross_entropy: float = 0.0,
        reduction: str = "mean",
        rescale: bool = True,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        pool_ranks: bool = False,
    ) -> None:
        super().__init__(_checked_weight(weight))
        check_choice("target", target, ("auto", "round", "narrow"))
        check_choice("kurtosis", kurtosis, ("signed", "absolute"))
        check_choice("covariance", covariance, ("diagonal", "full"))
        check_choice("reduction", reduction, _REDUCTIONS)
        self.target_mean = check_number("target_mean", target_mean)
        self.target_std = check_number("target_std", target_std)
        self.kurtosis_weight = check_number("kurtosis_weight", kurtosis_weight, allow_zero=True)
        self.cross_entropy = check_number("cross_entropy", cross_entropy, allow_zero=True)
        self.label_smoothing = check_number("label_smoothing", label_smoothing, allow_zero=True)
        if self.label_smoothing >= 1:
            raise ValueError(
                f"label_smoothing must be below 1, where all centres merge; got {label_smoothing}."
            )
        self.target = target
        self.kurtosis = kurtosis
        self.covariance = covariance
        self.reduction = reduction
        self.rescale = rescale
        self.ignore_index = ignore_index
        self.pool_ranks = pool_ranks

    def forward(self, z: Tensor, labels: Tensor) -> Tensor:
        """Return the loss of (N, D) outputs, for N class indices or (N, D) probabilities."""
        check_batch(z, labels, self.ignore_index)
        check_choice("reduction", self.reduction, _REDUCTIONS)  # Toolkits assign to it.
        self._check_num_classes(z.shape[1])
        with torch.autocast(z.device.type, enabled=False):
            z = z.to(torch.promote_types(z.dtype, torch.float32))
            targets = to_probabilities(z, to_device(labels, z.device), self.ignore_index)
            if self.pool_ranks:
                if self.reduction == "none":
                    raise ValueError("pool_ranks=True needs reduction='mean' or 'sum'.")
                z, targets = pool_rows(torch.cat([z, targets], dim=1)).chunk(2, dim=1)
            return self._loss(z, targets, hard_labels=labels.ndim == 1)

    def _loss(self, z: Tensor, targets: Tensor, *, hard_labels: bool) -> Tensor:
        num_classes = z.shape[1]
        heaviest, classes = targets.max(dim=1)
        counted = (heaviest != 0).to(z.dtype)
        groups = ClassGroups(classes, counted, num_classes)
        class_weights = self._class_weights(z)
        weights = (targets * class_weights).sum(dim=1)
        # Cross-entropy's mean divides by the weights for class indices, and by N for soft labels.
        divisor = weights if hard_labels else counted
        if self.label_smoothing:
            uniform = counted[:, None] / num_classes
            targets = targets + self.label_smoothing * (uniform - targets)

        offsets = z.sub(targets, alpha=self.target_mean) / self.target_std
        losses = self._sample_losses(offsets, groups)
        losses = losses * (self._balancing_weights(groups) if self.weight is None else weights)
        if self._is_narrow(num_classes):
            losses = losses / num_classes + weights * self._narrow_losses(offsets, targets)
        if self.rescale:
            losses = losses * (self.target_std**2 / self.target_mean)
        if self.cross_entropy:
            entropies = nn.functional.cross_entropy(z, targets, class_weights, reduction="none")
            losses = losses + self.cross_entropy * entropies
        return self._reduce(losses, divisor)

    def _balancing_weights(self, groups: ClassGroups) -> Tensor:
        """Return a weight for each sample, such that every class in the batch counts the same."""
        if self.reduction == "sum" and not self.rescale:
            return groups.shares  # The published formula counts each class once.
        return groups.shares * groups.counts.sum() / (groups.counts > 0).sum().clamp_min(1)

    def _is_narrow(self, num_classes: int) -> bool:
        if self.target == "auto":
            return num_classes >= MANY_CLASSES and self.rescale and not self.cross_entropy
        return self.target == "narrow"

    def _narrow_losses(self, offsets: Tensor, targets: Tensor) -> Tensor:
        """Return each sample's loss under the narrow target.

        It is half the square of the true class's offset less a soft maximum of the others' offsets.
        """
        softness = self.target_mean / DEFAULT_MEAN / self.target_std
        others = ((1 - targets).clamp_min(0) / (offsets.shape[1] - 1)).log()
        nearest = softness * (offsets / softness + others).logsumexp(dim=1)
        squares = ((targets * offsets).sum(dim=1) - nearest).square()
        if self.rescale:
            squares = _huber(squares, self.target_mean / self.target_std)
        return squares / 2

    def _class_weights(self, z: Tensor) -> Tensor:
        if self.weight is None:
            return z.new_ones(z.shape[1])
        return to_device(self.weight.to(z.dtype), z.device)

    def _sample_losses(self, offsets: Tensor, groups: ClassGroups) -> Tensor:
        """Return losses whose mean over a class is its KL divergence plus its kurtosis term.

        The offsets from the centres are in units of target_std, so their target is N(0, I).
        """
        squared_distances = offsets.square().sum(dim=1)
        if self.rescale:
            squared_distances = _huber(squared_distances, self.target_mean / self.target_std)

        centred = groups.centred(offsets)
        squares = centred.square()
        variances = groups.mean(squares).clamp_min(VARIANCE_FLOOR)
        spectrum = variances
        if self.covariance == "full":
            spectrum = groups.covariance_eigenvalues(centred).clamp_min(VARIANCE_FLOOR)
        spread = -spectrum.log().sum(dim=1) - offsets.shape[1]
        spread = spread * (groups.counts >= _SAMPLES_FOR_VARIANCE)

        standardised = squares / variances.index_select(0, groups.slots)
        excess = groups.mean(standardised.square().mean(dim=1, keepdim=True)).squeeze(1) - 3
        if self.kurtosis == "absolute":
            excess = excess.abs()
        excess = excess * (groups.counts >= _SAMPLES_FOR_KURTOSIS)
        class_terms = spread / 2 + self.kurtosis_weight * excess
        return squared_distances / 2 + class_terms.index_select(0, groups.slots)

    def _reduce(self, weighted: Tensor, weights: Tensor) -> Tensor:
        if self.reduction == "none":
            return weighted
        if self.reduction == "sum":
            return weighted.sum()
        total = weights.sum()
        return weighted.sum() / torch.where(total > 0, total, 1.0)

    def _check_num_classes(self, num_classes: int) -> None:
        if self.weight is not None and len(self.weight) != num_classes:
            raise ValueError(f"weight has {len(self.weight)} entries for {num_classes} classes.")
        if self.covariance == "full" and num_classes > MAX_FULL_COVARIANCE_CLASSES:
            raise ValueError(
                f"covariance='full' takes at most {MAX_FULL_COVARIANCE_CLASSES} classes, since it "
                f"decomposes a D×D matrix for each; got {num_classes}. Use covariance='diagonal'."
            )


def _huber(squared: Tensor, radius: float) -> Tensor:
    """Return d² up to the radius and a line in d beyond it, which bounds a sample's gradient."""
    # The clamp keeps the unused branch's gradient finite at d = 0.
    linear = 2 * radius * squared.clamp_min(radius**2).sqrt() - radius**2
    return torch.where(squared > radius**2, linear, squared)


def _checked_weight(weight: Tensor | None) -> Tensor | None:
    if weight is None:
        return None
    weight = torch.as_tensor(weight).detach().clone()
    if weight.ndim != 1 or not (weight.isfinite().all() and (weight >= 0).all() and weight.any()):
        raise ValueError(
            "weight must hold one finite, non-negative number for each class, not all zero."
        )
    return weight
