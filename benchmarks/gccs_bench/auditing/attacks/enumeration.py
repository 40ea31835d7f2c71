"""An exhaustive L0 attack, which tries every way to set a few values to 0 or 1.

The nearest relative is CornerSearch (Croce and Hein 2019), which ranks single changes in the same
way and then samples sets of them. Here the budget is small enough to try every set.
"""

import math

import torch
from torch import Tensor

from gccs_plugin.torch_guards.devices import sent

from .search import Search

# However small the network, the overhead of a pass costs as much as these bytes of activations.
_LEAST_BYTES = 100_000


def is_affordable(search: Search, most_bytes: float) -> bool:
    """Return whether the passes for one image have at most these bytes of activations in all."""
    model = search.model
    if not search.norm.is_whole or model.is_random or search.eps > math.log2(1 + most_bytes):
        return False
    values = model.x[0].numel()
    count = sum(math.comb(values, size) * 2**size for size in range(1, int(search.eps) + 1))
    return count * _LEAST_BYTES <= most_bytes and count * model.bytes_per_image <= most_bytes


def enumerate_changes(search: Search) -> None:
    """Try each image's sets of changes, most promising first, until one is misclassified."""
    for row in search.rows().split(1) if search.still_robust.any() else ():
        clean = search.model.x[row].flatten().cpu()
        levels, places = torch.stack([clean != 0, clean != 1]).nonzero().T
        singles = torch.arange(len(places))
        worth = _tried(search, row, places[:, None], levels[:, None])
        for size in range(2, int(search.eps) + 1):
            if not search.still_robust[row]:
                break
            sets = torch.combinations(singles, size)
            sets = sets[(places[sets].sort().values.diff() > 0).all(dim=1)]
            sets = sets[worth[sets].sum(dim=1).argsort(descending=True)]
            _tried(search, row, places[sets], levels[sets])


def _tried(search: Search, row: Tensor, places: Tensor, levels: Tensor) -> Tensor:
    """Return the margin of each set of changes, up to the first batch with a success."""
    model, margins = search.model, torch.zeros(len(places))
    clean = model.images(row)
    for part in model.pools(torch.arange(len(places))):
        where, values = sent(places[part], model.device), sent(levels[part].float(), model.device)
        points = clean.flatten(1).expand(len(part), -1).scatter(1, where, values)
        points, rows = points.view(-1, *clean.shape[1:]), row.expand(len(part))
        margins[part] = model.aim[rows].margins(z := model.scores(points))
        if not search.record(rows, points, z).any():
            break
    return margins
