"""The order of the attacks, and how much effort each image gets."""

import torch
from torch import Tensor

from gccs_adapters.guard import Guarded

from ..progress import track
from ._gradient import ascend_margin
from ._schedule import SCHEDULE
from ._search import Search
from ._square import square_search

LONG, TRANSFER, GRADIENT_FREE = "long", "transfer", "square"
WHITE_BOX = ("margin", "targeted", "restarts", LONG)


def run_cascade(search: Search, surrogate: Guarded | None) -> None:
    stages = [*(() if search.model.gradient_failure else WHITE_BOX), GRADIENT_FREE]
    if surrogate:
        stages.insert(-1, TRANSFER)
    pairs = _Pairs(search)
    for stage in track(stages, "Audit"):
        if stage == "margin":
            ascend_margin(search, search.rows(), SCHEDULE.margin_steps)
        elif stage == "targeted":
            _targeted(search, pairs)
        elif stage == "restarts":
            _restarts(search, pairs)
        elif stage == LONG:
            _long_runs(search, pairs)
        elif stage == TRANSFER:
            for start in ("clean", "random"):
                ascend_margin(
                    search, search.rows(), SCHEDULE.transfer_steps, start=start, surrogate=surrogate
                )
        else:
            _gradient_free(search)
        search.finish(stage)


class _Pairs:
    """For each image and each of its nearest rivals, the share of the clean gap closed so far."""

    def __init__(self, search: Search) -> None:
        self.search = search
        self.closed = torch.full_like(search.model.rival_margins, -torch.inf)
        self.spent = torch.zeros_like(self.closed)
        self.found_flat_margin = False

    def attack(self, rows: Tensor, ranks: Tensor, steps: int) -> None:
        model = self.search.model
        rivals, clean = model.rivals[rows, ranks], model.rival_margins[rows, ranks]
        reached = ascend_margin(self.search, rows, steps, rivals=rivals, start="random")
        closed = 1 - reached / clean.clamp_max(-1e-30)
        before = self.closed[rows, ranks]
        gains = (closed.clamp_max(1) - before.clamp_min(0))[self.spent[rows, ranks] > 0]
        self.found_flat_margin |= bool((gains > SCHEDULE.sudden_gain).any())
        self.closed[rows, ranks] = torch.maximum(before, closed)
        self.spent[rows, ranks] += steps

    def most_promising(self, runs_per_image: float) -> tuple[Tensor, Tensor]:
        rows = self.search.rows()
        closed = (
            self.closed[rows] + SCHEDULE.optimism / self.spent[rows].clamp_min(1).sqrt()
        ).flatten()
        count = min(
            max(round(runs_per_image * len(rows)), SCHEDULE.least_runs),
            int((closed > -torch.inf).sum()),
        )
        chosen = closed.topk(count).indices
        return rows[chosen // self.closed.shape[1]], chosen % self.closed.shape[1]


def _targeted(search: Search, pairs: _Pairs) -> None:
    """A few steps towards each near rival, to learn which are worth more."""
    for group in torch.arange(search.model.rivals.shape[1]).split(SCHEDULE.rivals_at_once):
        before = len(search.rows())
        for rank in group.tolist():
            rows = search.rows()
            pairs.attack(rows, torch.full_like(rows, rank), SCHEDULE.targeted_steps)
        if len(search.rows()) == before:
            break  # These rivals broke nothing, so farther ones are unlikely to.


def _restarts(search: Search, pairs: _Pairs) -> None:
    """Ever longer runs on ever fewer near misses. A round that pays widens the next."""
    broken_share = 0.0
    for number in range(SCHEDULE.most_rounds):
        planned = SCHEDULE.rounds[min(number, len(SCHEDULE.rounds) - 1)]
        before = len(search.rows())
        runs = planned.runs_per_image + SCHEDULE.widening * broken_share
        pairs.attack(*pairs.most_promising(runs), planned.steps)
        broken_share = 1 - len(search.rows()) / max(before, 1)
        if not len(search.rows()) or (number >= len(SCHEDULE.rounds) - 1 and not broken_share):
            return


def _long_runs(search: Search, pairs: _Pairs) -> None:
    """Long runs on every image, for a model whose margin is flat and then falls away.

    There a short run says nothing about which images will fall, so the restarts miss them.
    """
    if not pairs.found_flat_margin:
        rows = search.rows()
        probed = rows[torch.randperm(len(rows))[: SCHEDULE.probes]]
        pairs.attack(probed, torch.zeros_like(probed), SCHEDULE.probe_steps)
    if not pairs.found_flat_margin:
        return
    # With few classes the same rivals come round again, from new starts.
    ranks = (
        torch.arange(SCHEDULE.most_sweeps * SCHEDULE.rivals_per_sweep)
        % search.model.rivals.shape[1]
    )
    for group in search.model.rivals[:, ranks].split(SCHEDULE.rivals_per_sweep, dim=1):
        before = len(search.rows())
        ascend_margin(
            search,
            search.rows(),
            SCHEDULE.long_steps,
            start="random",
            first_step=SCHEDULE.long_first_step,
            decay=SCHEDULE.long_step_decay,
        )
        for rivals in group.T:
            rows = search.rows()
            ascend_margin(
                search, rows, SCHEDULE.long_targeted_steps, rivals=rivals[rows], start="random"
            )
        if before - len(search.rows()) <= SCHEDULE.idle_share * len(search.standing):
            return


def _gradient_free(search: Search) -> None:
    """A short search that grows while it finds what the gradients missed."""
    white_box, queries = search.margin.clone(), SCHEDULE.first_queries
    blind = search.without_gradient | bool(search.model.gradient_failure)
    rows = search.rows()
    while len(rows) and queries <= SCHEDULE.most_queries:
        outdone = square_search(search, rows, queries) > white_box[rows]
        if search.standing[rows].all() and outdone.float().mean() < SCHEDULE.outdone_share:
            rows = rows[blind[rows]]  # For these, this search is the only real attack.
        rows, queries = rows[search.standing[rows]], queries * SCHEDULE.query_growth
