"""Smallest perturbations, beside adv-lib's attacks at AttackBench's settings."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import gccs_bench
from gccs_adapters.guard import seeded
from gccs_plugin.adversarial.norms import NORMS

from ..records import Record, Records, print_table
from .cases import Case
from .measuring import AUDIT, counted

IMAGES = 40
_STEPS, _EQUAL_STEPS = 1000, 275  # A step is two passes, and the audit takes at most 550.


def _adv_lib(name: str, model: nn.Module, x: Tensor, y: Tensor, **options: Any) -> Tensor:
    return getattr(importlib.import_module("adv_lib.attacks"), name)(model, x, y, **options)


def _peers(norm: str) -> dict[str, Callable[[nn.Module, Tensor, Tensor], Tensor]]:
    order, steps = NORMS[norm].order, _EQUAL_STEPS if NORMS[norm].is_sparse else _STEPS
    first_step: Record = {"α_init": 10 if norm == "linf" else 1}  # noqa: RUF001
    duals: Record = {"dual_ratio_init": 0.01, "dual_min_ratio": 1e-6}
    peers = {"FMN": partial(_adv_lib, "fmn", norm=order, steps=steps, **first_step)}
    if norm == "l0":
        peers["sigma-zero"] = partial(_adv_lib, "sigma_zero", num_steps=steps)
    else:
        peers["PDPGD"] = partial(_adv_lib, "pdpgd", norm=order, num_steps=steps, **duals)
    if norm == "l2":
        peers["DDN"] = partial(_adv_lib, "ddn", steps=steps, levels=None)
    return dict(peers)


def measure_distances(case: Case, known_runs: Record | None = None) -> Record:
    model, (x, y) = case.model(), (part[:IMAGES] for part in case.images())

    def ours(*batch: Any) -> Tensor:
        return gccs_bench.distances(*batch, norm=case.norm).adversarial

    runs = dict(known_runs or {})
    for name, attack in ({AUDIT: ours} | ({} if runs else _peers(case.norm))).items():
        with seeded(0), counted(model) as passes:
            examples = attack(model, x.clone(), y)
        found = judged(model, x, y, examples, case.norm).tolist()
        runs[name] = {
            "passes": sum(passes),
            "distances": [round(size, 6) if np.isfinite(size) else None for size in found],
        }
    return {"half": case.half, "runs": runs}


@torch.no_grad()
def judged(model: nn.Module, x: Tensor, y: Tensor, examples: Tensor, norm: str) -> Tensor:
    """Return each example's size: 0 if the image is misclassified, and infinite for a failure."""
    examples = examples.detach().clamp(0, 1)
    sizes = NORMS[norm]().size(examples - x).flatten()
    sizes[model(examples).argmax(dim=1) == y] = torch.inf
    return sizes.where(model(x).argmax(dim=1) == y, 0)


def optimality(distances: np.ndarray, best: np.ndarray) -> float:
    """Return AttackBench's optimality: 1 for the best curve of accuracy, and 0 for no attack."""
    end = best[np.isfinite(best)].max()
    unattacked = end * (best > 0).mean()
    area, least = (np.minimum(sizes, end).mean() for sizes in (distances, best))
    return float((unattacked - area) / (unattacked - least))


def print_distances(records: Records) -> None:
    print("Smallest perturbations. Each pair is the audit, then the best peer for each image.\n")
    print_table(map(_row, sorted(records.read(), key=lambda case: (case["half"], case["norm"]))))


def _row(case: Record) -> Record:
    runs = case["runs"]
    found = {
        name: np.nan_to_num(np.array(run["distances"], float), nan=np.inf)
        for name, run in runs.items()
    }
    ours = found.pop(AUDIT)
    theirs = np.min(list(found.values()), axis=0)
    best, both = np.minimum(ours, theirs), np.isfinite(ours + theirs)
    passes = sum(runs[name]["passes"] for name in found)
    return {
        **{key: case[key] for key in ("model", "half", "norm")},
        "passes per image": f"{runs[AUDIT]['passes'] / len(ours):.0f}, {passes / len(ours):,.0f}",
        "not found": f"{np.isinf(ours).sum()}, {np.isinf(theirs).sum()}",
        "mean over the peers'": f"{ours[both].mean() / theirs[both].mean():.3f}",
        "optimality": f"{optimality(ours, best):.3f}, {optimality(theirs, best):.3f}",
    }
