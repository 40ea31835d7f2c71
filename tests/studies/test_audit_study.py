import logging

import numpy as np
import pytest
import torch

import linear
from studies.audit.distances import judged, optimality
from studies.audit.measuring import Contest
from studies.audit.tables import best_peer


def test_a_peer_is_counted_judged_and_overheard():
    def whitening(model, x, y, threat):
        torch.autograd.grad(model(x.requires_grad_()).sum(), x)
        model(x[:7])
        logging.getLogger("auto-attack").warning("Square Attack has\n decreased it")
        return torch.ones_like(x)

    contest = Contest(linear.trained(), linear.X, linear.Y, "linf", linear.EPS)
    record = contest.peer(whitening)
    assert record["passes"] == 2 * 50 + 7
    assert record["standing"] == linear.survivors(eps=0).sum()  # Its images exceed the budget.
    assert record["warnings"] == ["Square Attack has decreased it"]
    assert contest.audit()["standing"] == linear.survivors().sum() < record["standing"]


def test_the_best_peer_is_the_strongest_and_then_the_cheapest():
    runs = {"weak": (9, 1), "slow": (5, 30), "best": (5, 20)}
    case = {"peers": {name: {"standing": s, "passes": t} for name, (s, t) in runs.items()}}
    assert best_peer(case)[0] == "best"


def test_optimality_runs_from_no_attack_to_the_best():
    best = np.array([0, 1, 2, 4.0])
    assert optimality(best, best) == 1
    assert optimality(np.array([0, np.inf, np.inf, np.inf]), best) == 0
    assert optimality(np.array([0, 2, 3, 9]), best) == pytest.approx(3 / 5)


def test_an_example_that_fails_has_no_distance():
    model, unchanged = linear.trained(), linear.X
    found = judged(model, linear.X, linear.Y, unchanged, "l2")
    assert torch.equal(found.isinf(), linear.survivors(eps=0)) and found.min() == 0
