"""The order of the attacks, and how much effort each image gets."""

import torch
from torch import Tensor

from gccs_adapters._guard import Guarded

from .._progress import track
from ._gradient import climb
from ._search import Search
from ._square import square_search

LONG, TRANSFER, GRADIENT_FREE = "long", "transfer", "square"
WHITE_BOX = ("margin", "targeted", "restarts", LONG)

_MARGIN_STEPS = 6
_RIVALS_AT_ONCE = 9
_SCOUT_STEPS = 3
# Steps, and runs for each standing image. The most promising image–rival pairs get the runs.
_ROUNDS = ((10, 0.7), (30, 0.25), (80, 0.06))
_LEAST_RUNS, _WIDENING, _MAX_ROUNDS = 8, 6, 10
_OPTIMISM = 0.25
# A run that closes this much more of the gap than any before it shows that near misses mislead.
_LEAP = 0.4
_PROBES, _PROBE_STEPS = 16, 30
_LONG_STEPS, _LONG_TARGETED_STEPS, _RIVALS_A_SWEEP = 300, 100, 2
_MAX_SWEEPS, _IDLE_SHARE = 5, 0.002
_TRANSFER_STEPS = 20
_FIRST_QUERIES, _QUERY_GROWTH, _MAX_QUERIES = 20, 4, 5120
_OUTDONE_SHARE = 0.1


def run_cascade(search: Search, surrogate: Guarded | None) -> None:
    stages = [*(() if search.subject.gradient_failure else WHITE_BOX), GRADIENT_FREE]
    if surrogate:
        stages.insert(-1, TRANSFER)
    pairs = _Pairs(search)
    for stage in track(stages, "Audit"):
        if stage == "margin":
            climb(search, search.rows(), _MARGIN_STEPS)
        elif stage == "targeted":
            _targeted(search, pairs)
        elif stage == "restarts":
            _restarts(search, pairs)
        elif stage == LONG:
            _long_runs(search, pairs)
        elif stage == TRANSFER:
            for start in ("clean", "random"):
                climb(search, search.rows(), _TRANSFER_STEPS, start=start, surrogate=surrogate)
        else:
            _gradient_free(search)
        search.finish(stage)


class _Pairs:
    """For each image and each of its nearest rivals, the share of the clean gap closed so far."""

    def __init__(self, search: Search) -> None:
        self.search = search
        self.closed = torch.full_like(search.subject.rival_margins, -torch.inf)
        self.spent = torch.zeros_like(self.closed)
        self.leapt = False

    def attack(self, rows: Tensor, ranks: Tensor, steps: int) -> None:
        subject = self.search.subject
        rivals, clean = subject.rivals[rows, ranks], subject.rival_margins[rows, ranks]
        reached = climb(self.search, rows, steps, rivals=rivals, start="random")
        closed = 1 - reached / clean.clamp_max(-1e-30)
        before = self.closed[rows, ranks]
        gains = (closed.clamp_max(1) - before.clamp_min(0))[self.spent[rows, ranks] > 0]
        self.leapt |= bool((gains > _LEAP).any())
        self.closed[rows, ranks] = torch.maximum(before, closed)
        self.spent[rows, ranks] += steps

    def most_promising(self, runs_per_image: float) -> tuple[Tensor, Tensor]:
        rows = self.search.rows()
        # A pair that has had few steps has more left to gain.
        closed = (self.closed[rows] + _OPTIMISM / self.spent[rows].clamp_min(1).sqrt()).flatten()
        count = min(
            max(round(runs_per_image * len(rows)), _LEAST_RUNS), int((closed > -torch.inf).sum())
        )
        chosen = closed.topk(count).indices
        return rows[chosen // self.closed.shape[1]], chosen % self.closed.shape[1]


def _targeted(search: Search, pairs: _Pairs) -> None:
    """A few steps towards each near rival, to learn which are worth more."""
    for group in torch.arange(search.subject.rivals.shape[1]).split(_RIVALS_AT_ONCE):
        before = len(search.rows())
        for rank in group.tolist():
            rows = search.rows()
            pairs.attack(rows, torch.full_like(rows, rank), _SCOUT_STEPS)
        if len(search.rows()) == before:
            break  # These rivals broke nothing, so farther ones are unlikely to.


def _restarts(search: Search, pairs: _Pairs) -> None:
    """Ever longer runs on ever fewer near misses. A round that pays widens the next."""
    broken_share = 0.0
    for number in range(_MAX_ROUNDS):
        steps, runs = _ROUNDS[min(number, len(_ROUNDS) - 1)]
        before = len(search.rows())
        pairs.attack(*pairs.most_promising(runs + _WIDENING * broken_share), steps)
        broken_share = 1 - len(search.rows()) / max(before, 1)
        if not len(search.rows()) or (number >= len(_ROUNDS) - 1 and not broken_share):
            return


def _long_runs(search: Search, pairs: _Pairs) -> None:
    """Long runs on every image, for a model whose margin is flat and then falls away.

    There a short run says nothing about which images will fall, so the restarts miss them.
    """
    if not pairs.leapt:
        rows = search.rows()
        probed = rows[torch.randperm(len(rows))[:_PROBES]]
        pairs.attack(probed, torch.zeros_like(probed), _PROBE_STEPS)
    if not pairs.leapt:
        return
    # With few classes the same rivals come round again, from new starts.
    ranks = torch.arange(_MAX_SWEEPS * _RIVALS_A_SWEEP) % search.subject.rivals.shape[1]
    for group in search.subject.rivals[:, ranks].split(_RIVALS_A_SWEEP, dim=1):
        before = len(search.rows())
        climb(search, search.rows(), _LONG_STEPS, start="random", first_step=1, decay=1)
        for rivals in group.T:
            rows = search.rows()
            climb(search, rows, _LONG_TARGETED_STEPS, rivals=rivals[rows], start="random")
        if before - len(search.rows()) <= _IDLE_SHARE * len(search.standing):
            return


def _gradient_free(search: Search) -> None:
    """A short search that grows while it finds what the gradients missed."""
    white_box, queries = search.margin.clone(), _FIRST_QUERIES
    blind = search.without_gradient | bool(search.subject.gradient_failure)
    rows = search.rows()
    while len(rows) and queries <= _MAX_QUERIES:
        outdone = square_search(search, rows, queries) > white_box[rows]
        if search.standing[rows].all() and outdone.float().mean() < _OUTDONE_SHARE:
            rows = rows[blind[rows]]  # For these, this search is the only real attack.
        rows, queries = rows[search.standing[rows]], queries * _QUERY_GROWTH
