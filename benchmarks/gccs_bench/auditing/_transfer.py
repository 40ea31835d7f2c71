"""Measure how adversarial examples that were made on one model transfer to the others."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from gccs_adapters.guard import under_attack
from gccs_plugin.threat_models.norms import NORMS, Ball

from .attacks.gradient_source import own_source
from .attacks.model import ModelUnderAttack
from .attacks.schedule import DEFAULT_EFFORT, EFFORTS, StepSchedule
from .reporting.report import AuditReport

# The audit's examples stop just across the boundary, and those hardly transfer. Momentum helps
# too (Dong et al. 2018).
_PUSH = StepSchedule(20, first_step=0.5, momentum=0.8)

Batches = Iterable[tuple[Tensor, Tensor]]


def transfer_matrix(
    models: Sequence[nn.Module],
    batches: Sequence[Batches],
    reports: Sequence[AuditReport],
    seed: int,
) -> list[list[float | None]]:
    """Return each column's accuracy on the adversarial examples made for each row's model.

    An entry is None on the diagonal, and where two models take different pixels.
    """
    norm, eps, count = NORMS[reports[0].norm](), reports[0].eps, len(models)
    correct, start = torch.zeros(count, count, dtype=torch.float64), 0
    with ExitStack() as stack:
        networks = [stack.enter_context(under_attack(model, seed)) for model in models]
        for batch in zip(*batches, strict=True):
            rows, audited = torch.arange(len(batch[0][1])), []
            for network, (x, y), report in zip(networks, batch, reports, strict=True):
                model = ModelUnderAttack(network, x, y, len(x), EFFORTS[DEFAULT_EFFORT].draws)
                targets = report.targets
                audited.append(model if targets is None else model.aimed_at(targets[start + rows]))
            for row, (source, report) in enumerate(zip(audited, reports, strict=True)):
                points = report.adversarial[start + rows].to(source.device)
                if eps and not source.gradient_failure:
                    ball = Ball(source.images(rows), eps, norm)
                    points = own_source(source).climb(ball, points, source.aim, _PUSH)
                for column, other in enumerate(audited):
                    is_comparable = row != column and torch.equal(source.x, other.x)
                    correct[row, column] += (
                        _count_robust(other, points) if is_comparable else torch.nan
                    )
            start += len(rows)
    return [[None if total.isnan() else float(total) / start for total in row] for row in correct]


def _count_robust(model: ModelUnderAttack, points: Tensor) -> int:
    fooled = model.aim.is_met(model.scores(points, draws=1).argmax(dim=1))
    return int(((model.is_open & ~fooled) | model.is_exempt).sum())
