import gc
import weakref

import numpy as np
import pytest
import torch
from scipy.optimize import brentq, linprog
from torch import nn

import linear
from gccs_adapters import attack
from gccs_adapters.attacks.base import perturb
from gccs_adapters.attacks.library import AutoAttack
from gccs_adapters.checks import Threat
from gccs_bench import audit, compare, curve
from gccs_plugin.adversarial.norms import Linf
from support import Then, accuracy, counting, everything_about, tiny_network


def best_gain(direction, x, eps, norm):
    """The maximum of direction · δ over the ball, with x + δ in [0, 1]."""
    if norm == "linf":
        return direction @ np.clip(eps * np.sign(direction), -x, 1 - x)
    room = np.where(direction > 0, 1 - x, x)
    if norm == "l0":
        return np.sort(np.abs(direction) * room)[-eps:].sum()
    if norm == "l1":
        return -linprog(-np.abs(direction), [np.ones_like(x)], [eps], bounds=np.c_[0 * x, room]).fun
    scale = brentq(lambda t: np.linalg.norm(np.clip(t * direction, -x, 1 - x)) - eps, 0, 1e6)
    return direction @ np.clip(scale * direction, -x, 1 - x)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.02), ("l2", 0.11), ("l1", 0.9), ("l0", 1)])
@pytest.mark.parametrize("classes", [2, 3, 10])
def test_a_linear_models_optimum_is_found(classes, norm, eps):
    layer = nn.Linear(48, classes)
    layer.weight.data *= torch.linspace(0.5, 2, classes)[:, None]
    x = (1.6 * torch.rand(200, 3, 4, 4) - 0.3).clamp(0, 1)
    layer.bias.data = -layer.weight.data.sum(dim=1) / 2
    model = nn.Sequential(nn.Flatten(), layer)
    z, weights = model(x).detach().double().numpy(), layer.weight.detach().double().numpy()
    y = z.argmax(axis=1)
    expected = [
        all(
            logits[own] - logits[competitor]
            > best_gain(weights[competitor] - weights[own], image, eps, norm)
            for competitor in set(range(classes)) - {own}
        )
        for image, logits, own in zip(x.flatten(1).double().numpy(), z, y, strict=True)
    ]
    report = audit(model, x, torch.from_numpy(y), eps=eps, norm=norm)
    assert 0.15 < np.mean(expected) < 0.95
    assert report.survived.tolist() == expected


def test_a_thousand_classes_in_bounded_batches():
    layer, x, sizes = nn.Linear(64, 1000, bias=False), 0.2 + 0.6 * torch.rand(60, 1, 8, 8), []
    model = Then(layer, before=lambda x: sizes.append(len(x)) or x.flatten(1) - 0.5)
    z = model(x).detach()
    y = z.argmax(dim=1)
    gains = 0.003 * (layer.weight[None] - layer.weight[y][:, None]).abs().sum(dim=2)
    expected = (z + gains).argmax(dim=1) == y
    sizes.clear()
    assert torch.equal(audit(model, x, y, eps=0.003, batch_size=16).survived, expected)
    assert 10 < expected.sum() < 50
    assert max(sizes) == 16


@pytest.mark.parametrize(
    ("norm", "order", "eps"),
    [("linf", torch.inf, 0.1), ("l2", 2, 0.5), ("l1", 1, 1.5), ("l0", 0, 2)],
)
def test_the_evidence_holds(trained, images, norm, order, eps):
    model, (x, y) = trained("gccs").train(), images
    before = everything_about(model)
    with torch.inference_mode():
        report = audit(model, x, y, eps=eps, norm=norm)
    assert everything_about(model) == before
    assert (report.adversarial - x).flatten(1).norm(order, dim=1).max() <= eps + 1e-5
    assert report.adversarial.min() >= 0 and report.adversarial.max() <= 1
    assert accuracy(model.eval(), report.adversarial, y) == report.robust < report.clean - 0.2
    assert report.clean == accuracy(model, x, y)
    assert list(report.by_attack.values())[-1] == report.robust


@pytest.mark.slow
def test_logit_scale_does_not_move_the_worst_case(trained, digits):
    model, (x, y) = trained("cross-entropy"), digits.test.sample(200).tensors()
    plain = audit(model, x, y, eps=0.1).robust
    for scale in (100, 1e-3):
        scaled = Then(model, lambda z, scale=scale: scale * z)
        assert abs(audit(scaled, x, y, eps=0.1).robust - plain) < 0.01


def test_logit_scale_does_fool_stock_pgd(trained, images):
    model = Then(trained("cross-entropy"), lambda z: 100 * z).eval()
    stock = accuracy(model, attack(model, *images, "pgd", eps=0.1), images[1])
    assert stock > audit(model, *images, eps=0.1).robust + 0.3


@pytest.mark.slow
def test_as_strong_as_reference_autoattack(trained, images):
    model, (x, y) = trained("gccs"), (part[:20] for part in images)
    reference = accuracy(model, perturb(AutoAttack(), model, x, y, Threat(Linf(), 0.1)), y)
    assert 0 < audit(model, x, y, eps=0.1).robust <= reference


def test_curves_never_rise_and_never_attack_twice(trained, images, short_search):
    budgets = [0.12, 0.0, 0.06, 0.09]
    largest, zero, small, middle = curve(trained("gccs"), *images, eps=budgets)
    assert [report.eps for report in (largest, zero, small, middle)] == budgets
    assert zero.clean == zero.robust > small.robust > middle.robust > largest.robust
    assert not (largest.survived & ~small.survived).any()
    broken = ~small.survived
    assert torch.equal(largest.adversarial[broken], small.adversarial[broken])


def test_a_sparse_curve_counts_changed_values(trained, images):
    reports = curve(trained("gccs"), *images, eps=[0, 1, 3], norm="l0")
    changed = [(one.adversarial != images[0]).flatten(1).sum(dim=1).max() for one in reports]
    assert changed == [0, 1, 3]
    assert reports[0].robust > reports[1].robust > reports[2].robust


@pytest.mark.slow
def test_more_effort_costs_more_and_finds_no_less(trained, images):
    costs, left = [], []
    for effort in ("quick", "standard", "thorough"):
        seen = []
        model = Then(trained("gccs"), before=lambda x, seen=seen: seen.append(len(x)) or x)
        left.append(audit(model, images[0][:40], images[1][:40], eps=0.1, effort=effort).robust)
        costs.append(sum(seen))
    assert 3 * costs[0] < 2 * costs[1] < costs[2]
    assert left[0] >= left[1] >= left[2] > 0


@pytest.mark.parametrize("call", [1, 5, 12, 30, 60])
def test_an_interrupt_leaves_no_trace(trained, images, call):
    calls = iter(range(1, 10**6))

    def interrupting(z):
        if next(calls) == call:
            raise KeyboardInterrupt
        return z

    model = Then(trained("gccs"), interrupting).train()
    before = everything_about(model)
    with pytest.raises(KeyboardInterrupt):
        audit(model, *images, eps=0.1)
    assert everything_about(model) == before
    assert not torch.overrides._get_current_function_mode_stack()


def test_the_attacks_images_are_freed_without_the_garbage_collector():
    gc.disable()
    try:
        report = audit(linear.trained(), linear.X, linear.Y, eps=linear.EPS, effort="quick")
        examples = weakref.ref(report.adversarial)
        del report
        assert examples() is None
    finally:
        gc.enable()


def refusal_of_the_cpu():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**60, dtype=torch.uint8)
    return caught.value


@pytest.mark.parametrize(
    "full", [torch.OutOfMemoryError(), RuntimeError("MPS out of memory"), refusal_of_the_cpu()]
)
def test_the_batch_is_halved_until_it_fits(full):
    sizes = []

    def within_twelve(x):
        if len(x) > 12 or (len(x) > 6 and x.requires_grad):
            raise full
        sizes.append(len(x))
        return x

    model = Then(linear.trained(), before=within_twelve)
    report = audit(model, linear.X, linear.Y, eps=linear.EPS, batch_size=48)
    assert torch.equal(report.survived, linear.survivors()) and not report.warnings
    assert max(sizes) == 12 and max(sizes[-10:]) == 6


def test_compare_pairs_the_same_images(trained, images):
    options = {"eps": 0.12, "effort": "quick"}
    plain, robust = (audit(trained(n), *images, **options) for n in ("cross-entropy", "pgd-at"))
    gain = compare(robust, plain)
    assert gain.difference == pytest.approx(robust.robust - plain.robust)
    assert 0 < gain.interval[0] < gain.difference < gain.interval[1]
    assert gain.p_value < 0.01
    other = audit(trained("pgd-at"), images[0].flip(0), images[1].flip(0), **options)
    with pytest.raises(ValueError, match="same images"):
        compare(other, plain)


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda z: z * torch.nan, "NaN"),
        (lambda z: z[:, :, None], "tensor of logits"),
        (lambda z: z[:, 0].long(), "torch.int64"),
        (lambda z: {"a": z.repeat(1, 3), "b": z.repeat(1, 2)}, "Cannot tell"),
    ],
)
def test_unusable_outputs_are_errors(images, after, message):
    with pytest.raises(ValueError, match=message):
        audit(Then(tiny_network(), after), *images, eps=0.1)


def test_nan_that_only_an_attack_reaches_is_an_error(trained, images):
    model = Then(trained("gccs"), before=lambda x: x / ((16 * x) % 1 == 0))
    with pytest.raises(ValueError, match="NaN"):
        audit(model, *images, eps=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 8}, "8/255"),
        ({"eps": -1}, "eps"),
        ({"eps": 0.1, "norm": "l3"}, "linf, l2, l1, l0"),
        ({"eps": 0.1, "norm": "l0"}, "must be whole"),
        ({"eps": 65, "norm": "l0"}, "64 values"),
        ({"eps": 255, "norm": "l1"}, "64 values"),
        ({"eps": 0.1, "effort": "hard"}, "quick, standard, thorough"),
        ({"eps": 0.1, "surrogate": tiny_network(3)}, "3 classes"),
    ],
)
def test_bad_options(images, options, message):
    with pytest.raises(ValueError, match=message):
        audit(tiny_network(), *images, **options)


def test_an_undefended_model_costs_little(trained, images):
    model, (x, y) = trained("cross-entropy"), (part[:10] for part in images)
    with counting(model) as passes:
        assert audit(model, x, y, eps=0.3).robust == 0
    assert sum(passes) <= 150


def test_two_values_are_enumerated():
    """Only one pair of pixels, both turned on, changes the prediction, and no gradient shows it."""

    class Lock(nn.Module):
        def forward(self, x):
            opened = (x[:, 0, 1, 2] * x[:, 0, 6, 5]) ** 50
            return torch.stack([0.5 + 1e-3 * x.mean(dim=(1, 2, 3)), opened], dim=1)

    x, y = 0.1 + 0.2 * torch.rand(4, 1, 8, 8), torch.zeros(4).long()
    report = audit(Lock(), x, y, eps=2, norm="l0")
    assert report.by_attack["margin"] > report.by_attack["exhaustive"] == 0


def test_a_cpus_batch_is_bounded_by_its_activations(monkeypatch):
    model, sizes = tiny_network().eval(), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    # The images, and the inputs of the normalisation and of the last layer.
    monkeypatch.setattr("gccs_bench.auditing.attacks.model._CPU_BYTES", 5 * 4 * (64 + 256 + 256))
    audit(model, linear.X, linear.Y, eps=0.01, effort="quick")
    assert max(sizes) == 5
