"""The order of the attacks, and how much effort each image gets."""

import torch
from torch import Tensor

from gccs_adapters._guard import Guarded

from .._progress import track
from ._gradient import climb
from ._search import Search
from ._square import square_search

WHITE_BOX = ("margin", "targeted", "restarts")
TRANSFER, GRADIENT_FREE = "transfer", "square"

_MARGIN_STEPS = 10
_RIVALS_AT_ONCE = 9
_SCOUT_STEPS = 3
# Steps, and runs for each standing image. The most promising image–rival pairs get the runs.
_FOLLOW_UPS = ((10, 1.5), (30, 0.4))
_RESTART_STEPS, _RESTART_SHARE, _LEAST_RESTARTS, _MAX_RESTART_ROUNDS = 50, 0.15, 16, 8
_TRANSFER_STEPS = 20
_FIRST_QUERIES, _QUERY_GROWTH, MAX_QUERIES = 20, 4, 5120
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

    def attack(self, rows: Tensor, ranks: Tensor, steps: int, **options: object) -> None:
        subject = self.search.subject
        rivals, clean = subject.rivals[rows, ranks], subject.rival_margins[rows, ranks]
        reached = climb(self.search, rows, steps, rivals=rivals, **options)  # type: ignore[arg-type]
        closed = 1 - reached / clean.clamp_max(-1e-30)
        self.closed[rows, ranks] = torch.maximum(self.closed[rows, ranks], closed)

    def most_promising(self, runs_per_image: float, least: int) -> tuple[Tensor, Tensor]:
        rows = self.search.rows()
        closed = self.closed[rows].flatten()
        count = min(max(round(runs_per_image * len(rows)), least), int((closed > -torch.inf).sum()))
        chosen = closed.topk(count).indices
        return rows[chosen // self.closed.shape[1]], chosen % self.closed.shape[1]


def _targeted(search: Search, pairs: _Pairs) -> None:
    for group in torch.arange(search.subject.rivals.shape[1]).split(_RIVALS_AT_ONCE):
        before = len(search.rows())
        for rank in group.tolist():
            rows = search.rows()
            pairs.attack(rows, torch.full_like(rows, rank), _SCOUT_STEPS)
        if len(search.rows()) == before:
            break  # These rivals broke nothing, so farther ones are unlikely to.
    for steps, runs in _FOLLOW_UPS:
        pairs.attack(*pairs.most_promising(runs, _LEAST_RESTARTS), steps, start="random")


def _restarts(search: Search, pairs: _Pairs) -> None:
    """Long runs on the near misses, for as long as they break something."""
    for _ in range(_MAX_RESTART_ROUNDS):
        before = len(search.rows())
        chosen = pairs.most_promising(_RESTART_SHARE, _LEAST_RESTARTS)
        pairs.attack(*chosen, _RESTART_STEPS, start="random")
        if len(search.rows()) == before:
            return


def _gradient_free(search: Search) -> None:
    """A short search that grows while it finds what the gradients missed."""
    white_box, queries = search.margin.clone(), _FIRST_QUERIES
    blind = search.without_gradient | bool(search.subject.gradient_failure)
    rows = search.rows()
    while len(rows) and queries <= MAX_QUERIES:
        outdone = square_search(search, rows, queries) > white_box[rows]
        if search.standing[rows].all() and outdone.float().mean() < _OUTDONE_SHARE:
            rows = rows[blind[rows]]  # For these, this search is the only real attack.
        rows, queries = rows[search.standing[rows]], queries * _QUERY_GROWTH
