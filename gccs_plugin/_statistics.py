"""Per-class batch statistics, with static shapes and no D×D matrix in the diagonal form."""

import torch
from torch import Tensor

# Variances are at least this share of the target's, which keeps their logarithms finite.
VARIANCE_FLOOR = 1e-3


class ClassGroups:
    """Groups a batch's samples by class, into at most min(N, D) slots."""

    def __init__(self, classes: Tensor, counted: Tensor, num_classes: int) -> None:
        """`counted` is 1 for a sample that takes part and 0 for an ignored one."""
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
