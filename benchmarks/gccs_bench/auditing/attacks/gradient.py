"""The audit's gradient attacks. An image leaves a run as soon as it fools the model."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from gccs_plugin.threat_models.ascent import ascend
from gccs_plugin.torch_guards.devices import rows_of, sent

from .aim import Aim
from .gradient_source import GradientSource
from .schedule import Start, StepSchedule
from .search import Search

_STOCK_STEPS, _STOCK_STEP = 20, 0.25


def ascend_margin(
    search: Search,
    rows: Tensor,
    schedule: StepSchedule,
    source: GradientSource,
    competitors: Tensor | None = None,
    start: Start = "clean",
) -> Tensor:
    """Raise each image's margin, towards `competitors` if given. Return the highest reached."""
    reached = torch.full((len(rows),), -torch.inf)
    aim, waiting = search.model.aim[rows].towards(competitors), torch.arange(len(rows))
    while len(waiting := waiting[search.still_robust[rows[waiting]]]):
        pool, waiting = waiting[: search.pool_size], waiting[search.pool_size :]
        reached[pool] = _Runs(search, rows[pool], aim[pool], source).finish(schedule, start)
    return reached


class _Runs:
    """One pool of runs, which step together. An image may be in it once for each class."""

    def __init__(self, search: Search, rows: Tensor, aim: Aim, source: GradientSource) -> None:
        self.search, self.source = search, source
        self.rows, self.aim, self.places = rows, aim, torch.arange(len(rows))  # Of those going on.
        self.reached = torch.full((len(rows),), -torch.inf)
        self.candidates: list[tuple[Tensor, Tensor]] = []  # Rows, and points that seem to fool.

    def finish(self, schedule: StepSchedule, start: Start) -> Tensor:
        search, source = self.search, self.source
        ball, self.widths = search.ball(self.rows), schedule.widths()
        self.at_clean_images = start == "clean" and source.is_own
        first = ball.random_point() if start == "random" else ball.centre
        first = search.on_device(search.worst, self.rows) if start == "worst" else first
        last = ascend(
            ball, first, schedule.sizes(search.eps), self._slope, source.momentum(schedule)
        )
        # One call judges the ends of all the runs.
        rows, points = map(torch.cat, zip((self.rows, last), *self.candidates, strict=True))
        if len(rows):
            search.record(rows, points, z := search.model.scores(points))
            if source.stand_in is None:
                self._note(self.aim.margins(z[: len(last)]))
        return self.reached

    def _slope(self, points: Tensor) -> tuple[Tensor, Tensor | None]:
        search, source = self.search, self.source
        gradient, z = source.slope(points, self.aim, next(self.widths))
        if self.at_clean_images:
            search.note_gradient(self.rows, gradient)
            self.at_clean_images = False
        if source.is_exact or source.stand_in:
            self._note(self.aim.margins(z))
        if not source.is_own:
            z = search.model.scores(points)
        fooled = self.aim.is_met(z.argmax(dim=1))
        if source.error:
            fooled &= self.aim.towards(None).margins(z) > source.error
        if not fooled.any():
            return gradient, None
        self.candidates.append((self.rows[fooled], rows_of(points, fooled)))
        self.reached[self.places[fooled]] = 0
        going = ~torch.isin(self.rows, self.rows[fooled])
        self.rows, self.aim, self.places = self.rows[going], self.aim[going], self.places[going]
        return gradient, going

    def _note(self, margins: Tensor) -> None:
        self.reached[self.places] = self.reached[self.places].maximum(margins)


def survivors_of_stock_pgd(search: Search, rows: Tensor, least: float) -> int:
    """How many of these images withstand PGD as toolkits run it: on cross-entropy, fixed steps.

    It is zero as soon as no more than `least` can.
    """
    model, labels, standing = search.model, rows[:0], len(rows)

    def slope(points: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal labels, standing

        def batch(part: slice) -> tuple[Tensor, Tensor]:
            z = model.network(model.shortcuts.laid_out(near := points[part].requires_grad_()))
            loss = cross_entropy(z, sent(labels[part], z.device), reduction="sum")
            return torch.autograd.grad(loss, near)[0].contiguous(), z.argmax(dim=1)

        parts = zip(*model.in_batches(batch, len(points)), strict=True)
        gradient, predictions = map(torch.cat, parts)
        going = predictions.cpu() == labels
        standing -= int((~going).sum())
        going &= standing > least
        labels = labels[going]
        return gradient, going

    for pool in search.pools(rows):
        ball, labels = search.ball(pool), model.y[pool]
        last = ascend(ball, ball.random_point(), [_STOCK_STEP * search.eps] * _STOCK_STEPS, slope)
        standing -= int((model.predict(last) != labels).sum()) if len(last) else 0
        if standing <= least:
            return 0
    return standing
