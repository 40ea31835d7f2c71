"""The efforts are nested: each one's work is the beginning of the next one's."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from torch import nn

import linear
import optima
from gccs_bench import audit, curve, distances
from gccs_bench.auditing.attacks.schedule import EFFORTS
from support import Then, counting


@pytest.fixture(autouse=True)
def short_efforts(monkeypatch):
    """The nesting does not depend on the lengths. Short runs also leave more to luck."""
    short = {"restart_steps": (2,), "long_steps": (4,), "idle_rounds": 1, "masked_queries": 20}
    standard = replace(EFFORTS["standard"], margin_steps=1, targeted_steps=1, **short)
    thorough = replace(standard, margin_steps=3, draws=2, builds_on=standard)
    monkeypatch.setitem(EFFORTS, "quick", replace(standard, stops_early=True))
    monkeypatch.setitem(EFFORTS, "standard", standard)
    monkeypatch.setitem(EFFORTS, "thorough", thorough)
    monkeypatch.setattr("gccs_bench.auditing.cascade._MOST_QUERIES", 20)


def at_each_effort(attack, model, x, y, **options):
    results, costs = [], []
    for effort in EFFORTS:
        with counting(model) as passes:
            results.append(attack(model, x, y, effort=effort, **options))
        costs.append(sum(passes))
    assert costs == sorted(costs) and costs[0] < costs[2]
    return results


def assert_nested(reports):
    for lower, higher in pairwise(reports):
        assert not (higher.survived & ~lower.survived).any()
        left = list(higher.by_attack.values())
        assert left == sorted(left, reverse=True) and left[-1] == higher.robust


def test_a_higher_effort_keeps_the_very_examples_of_a_lower_one(trained, images):
    reports = at_each_effort(audit, trained("gccs"), *images, eps=0.1)
    assert_nested(reports)
    for lower, higher in pairwise(reports):
        assert torch.equal(higher.adversarial[~lower.survived], lower.adversarial[~lower.survived])
    assert reports[0].robust > reports[2].robust > 0
    assert [list(report.by_attack)[-1] for report in reports] == ["restarts", "square", "thorough"]


def test_the_efforts_are_nested_at_every_budget_of_a_curve(trained, images):
    curves = at_each_effort(curve, trained("gccs"), *images, eps=[0.07, 0.09, 0.11])
    for reports in zip(*curves, strict=True):
        assert_nested(reports)
    for reports in curves:
        for smaller, larger in pairwise(reports):
            assert not (larger.survived & ~smaller.survived).any()


def test_quick_does_not_stop_early_where_the_gradient_misleads():
    model = Then(linear.trained(), before=lambda x: (x * 255).round() / 255)
    quick, standard, _ = reports = at_each_effort(audit, model, linear.X, linear.Y, eps=0.15)
    assert_nested(reports)
    assert quick.by_attack == standard.by_attack and "bypass" in quick.by_attack


def test_no_distance_grows_with_the_effort(trained, images):
    x, y = (part[:6] for part in images)
    quick, standard, thorough = at_each_effort(distances, trained("gccs"), x, y)
    assert (quick.distances >= standard.distances).all()
    assert (standard.distances >= thorough.distances).all()
    assert quick.distances.sum() > thorough.distances.sum()


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_small_distances_stop_early_and_are_still_the_least(norm):
    model, x, y = optima.random_linear(10)
    # Moving the images towards the point where all classes tie brings every boundary
    # 50 times nearer.
    x = torch.full_like(x, 0.5).lerp(x, 0.02)
    with counting(model) as passes:
        found = distances(model, x, y, norm=norm).distances
    ratios = found / optima.to_any_class(model, x, norm)
    assert 0.999 < ratios.min() <= ratios.max() < 1.01
    assert sum(passes) < 200 * len(x)


def test_quick_finds_a_boundary_that_is_far_nearer_than_the_first_one():
    """Class 2 has the lowest logit, but a weight so large that it needs the least change."""
    layer, x = nn.Linear(4, 3).requires_grad_(False), torch.full((2, 1, 2, 2), 0.5)
    layer.weight.copy_(torch.tensor([0.0, 1, 1000])[:, None].expand(3, 4))
    layer.bias.copy_(torch.tensor([0.0, -3, -2004]))
    report = distances(nn.Sequential(nn.Flatten(), layer), x, torch.zeros(2).long(), effort="quick")
    assert report.median == pytest.approx(4 / 4000, rel=0.05)
