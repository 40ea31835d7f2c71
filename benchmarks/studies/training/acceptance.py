"""How often hardening accepts a far more robust model, by its true loss of clean accuracy.

Validation sets are drawn, with replacement, from the predictions that the part `hardening` stored.
To stand for a worse model, some of the hardened model's correct predictions are marked as wrong.
"""

from itertools import product

import torch
from torch import Tensor

from gccs_bench.hardening.search import Candidate, Selection
from gccs_bench.tables.records import Outcomes

from ..records import Record, Records, print_table
from .bench import Bench

_PART, _CASE, _LIMIT, _DRAWS = "acceptance", "resnet18", 0.03, 1000
_IMAGES = (50, 200, 1000)
# These are the true losses in points. None leaves the hardened model as it is.
_DROPS = (None, 3, 8, 13)


def measure(bench: Bench) -> None:
    keys = ({"part": _PART, "drop": drop, "images": n} for drop, n in product(_DROPS, _IMAGES))
    if bench.records.read(part="hardening", case=_CASE, method="default"):
        bench.run(_run, keys)


def _run(bench: Bench, key: Record) -> Record:
    (run,) = bench.records.read(part="hardening", case=_CASE, method="default")
    stored, generator = run["predictions"], torch.Generator().manual_seed(0)
    before, after = (Outcomes(**stored[name]).as_mask() for name in ("before", "after"))
    labels = torch.tensor(list(map(int, stored["labels"])))
    if key["drop"] is not None:
        wanted = int(before.sum()) - round(key["drop"] / 100 * len(labels))
        right = after.nonzero()[:, 0]
        after[right[torch.randperm(len(right), generator=generator)[wanted:]]] = False
    draws = torch.randint(len(labels), (_DRAWS, key["images"]), generator=generator)
    selections = [_selection(before[rows], after[rows], labels[rows]) for rows in draws]
    accepted = [(one, one.chosen) for one in selections if one.chosen]
    return {
        "true_drop": int(before.sum() - after.sum()) / len(labels),
        "draws": _DRAWS,
        "accepted": len(accepted),
        "accepted_without_caution": sum(not one.is_uncertain(model) for one, model in accepted),
        "accepted_by_strict_rule": sum(one.keeps_limit(model) for one, model in accepted),
    }


def _selection(before: Tensor, after: Tensor, labels: Tensor) -> Selection:
    """Let the command's own rule choose between the two models. The hardened one is far ahead."""
    original, hardened = (
        Candidate.scored("", share, share, was_right=before, is_right=right, labels=labels)
        for share, right in enumerate([before, after])
    )
    return Selection.within(_LIMIT, original, len(labels)).updated(hardened)


def summarise(records: Records) -> None:
    counts = "accepted", "accepted_without_caution", "accepted_by_strict_rule"
    rows = [
        {"true loss in points": f"{100 * run['true_drop']:.1f}", "validation images": run["images"]}
        | {name.replace("_", " "): f"{run[name] / run['draws']:.1%}" for name in counts}
        for run in records.read(part=_PART)
    ]
    if rows:
        print_table(rows)
