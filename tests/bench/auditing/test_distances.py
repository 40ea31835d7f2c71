"""Smallest perturbations and targeted audits, against the optima of linear models."""

import pytest
import torch

import linear
import optima
from gccs_bench import audit, distances
from support import Then, counting, everything_about, kinds

ORDERS = {"linf": torch.inf, "l2": 2, "l1": 1, "l0": 0}


@pytest.mark.parametrize("norm", ORDERS)
@pytest.mark.parametrize("classes", [2, 10])
def test_a_linear_models_distances_are_within_a_percent(classes, norm):
    model, x, y = optima.random_linear(classes)
    ratios = distances(model, x, y, norm=norm).distances / optima.to_any_class(model, x, norm)
    assert 0.9999 < ratios.min() <= ratios.max() < 1.01


@pytest.mark.parametrize("norm", ORDERS)
def test_every_distance_has_its_example(trained, images, norm):
    model, (x, y) = trained("gccs"), (part[:24].clone() for part in images)
    y[0] = (y[0] + 1) % 10
    before = everything_about(model)
    report = distances(model, x, y, norm=norm, effort="quick")
    assert everything_about(model) == before and not report.warnings
    assert report.distances[0] == 0 and torch.equal(report.distances > 0, report.correct)
    sizes = (report.adversarial - x).flatten(1).norm(ORDERS[norm], dim=1)
    torch.testing.assert_close(report.distances, sizes)
    assert report.adversarial.min() >= 0 and report.adversarial.max() <= 1
    for example, label in zip(report.adversarial, y, strict=True):
        assert model.eval()(example[None]).argmax() != label
    assert report.robust_at(0) == report.clean and report.robust_at(report.median) <= 0.5


def test_the_curve_is_the_worst_case_at_every_budget_within_550_passes():
    model = linear.trained()
    with counting(model) as passes:
        report = distances(model, linear.X, linear.Y)
    assert sum(passes) <= 550 * len(linear.X)
    for eps in (0.05, 0.1, 0.2):
        assert report.robust_at(eps) == linear.survivors(eps=eps).double().mean()


def test_an_image_that_cannot_fall_is_infinitely_far():
    model = Then(linear.trained(2), after=lambda z: z + torch.tensor([1e3, 0]))
    report = distances(model, linear.X[:3], torch.zeros(3).long(), effort="quick")
    assert report.distances.isinf().all() and torch.equal(report.adversarial, linear.X[:3])
    assert report.to_dict()["median"] is None and "not reached" in str(report)


def test_a_model_that_returns_only_its_label():
    model, x, y = optima.random_linear(10)
    labelling = Then(model, after=lambda z: torch.eye(10)[z.argmax(dim=1)])
    report = distances(labelling, x, y)
    assert (report.distances / optima.to_any_class(model, x, "linf")).max() < 1.01
    assert "no gradient" in kinds(report.warnings)


def test_a_random_model_has_no_distances():
    noisy = Then(linear.trained(), before=lambda x: x + 0.1 * torch.randn_like(x))
    with pytest.raises(ValueError, match="outputs are random"):
        distances(noisy, linear.X, linear.Y)


@pytest.mark.parametrize("norm", ["linf", "l1"])
def test_a_targeted_audit_reaches_the_linear_programs_optimum(norm):
    model, x, y = optima.random_linear(10)
    targets = (y + 3) % 10
    least = optima.to_targets(model, x, targets, norm)
    eps = 1.005 * float(least.median())
    report = audit(model, x, y, eps=eps, norm=norm, targets=targets)
    assert torch.equal(report.survived, least > eps)
    assert torch.equal(model(report.adversarial).argmax(dim=1) != targets, report.survived)


def test_targeted_distances():
    model, x, y = optima.random_linear(10, count=12)
    report = distances(model, x, y, targets=(y + 3) % 10)
    assert (report.distances / optima.to_targets(model, x, (y + 3) % 10)).max() < 1.01


def test_one_target_for_all_spares_its_own_class_and_other_errors():
    model, y = linear.trained(), linear.Y
    predictions = model(linear.X).argmax(dim=1)
    wrong = int(predictions[predictions != y][0])
    report = audit(model, [(linear.X, y)], eps=0, targets=wrong)
    assert torch.equal(report.survived, (predictions != wrong) | (y == wrong))
    assert torch.equal(audit(model, linear.X, y, eps=1, targets=3).survived, y == 3)


@pytest.mark.parametrize("targets", [10, -1, [1, 2], "cat", 0.5])
def test_bad_targets(targets):
    with pytest.raises(ValueError, match="targets"):
        audit(linear.trained(), linear.X, linear.Y, eps=0.1, targets=targets)
