import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from torch import nn

from gccs_adapters import attack
from gccs_adapters.attacks import Threat, perturb
from gccs_bench import audit, compare, curve
from gccs_bench.attacks import AutoAttack
from gccs_plugin.common.norms import Linf
from support import Then, accuracy, everything_about, tiny_network


def best_gain(direction, x, eps, norm):
    """The maximum of direction · δ over the ball, with x + δ in [0, 1]."""
    if norm == "linf":
        return direction @ np.clip(eps * np.sign(direction), -x, 1 - x)
    scale = brentq(lambda t: np.linalg.norm(np.clip(t * direction, -x, 1 - x)) - eps, 0, 1e6)
    return direction @ np.clip(scale * direction, -x, 1 - x)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.02), ("l2", 0.11)])
@pytest.mark.parametrize("classes", [2, 3, 10])
def test_a_linear_models_optimum_is_found(classes, norm, eps):
    linear = nn.Linear(48, classes)
    linear.weight.data *= torch.linspace(0.5, 2, classes)[:, None]
    x = (1.6 * torch.rand(200, 3, 4, 4) - 0.3).clamp(0, 1)
    linear.bias.data = -linear.weight.data.sum(dim=1) / 2
    model = nn.Sequential(nn.Flatten(), linear)
    z, weights = model(x).detach().double().numpy(), linear.weight.detach().double().numpy()
    y = z.argmax(axis=1)
    expected = [
        all(
            logits[own] - logits[rival] > best_gain(weights[rival] - weights[own], image, eps, norm)
            for rival in set(range(classes)) - {own}
        )
        for image, logits, own in zip(x.flatten(1).double().numpy(), z, y, strict=True)
    ]
    report = audit(model, x, torch.from_numpy(y), eps=eps, norm=norm)
    assert 0.2 < np.mean(expected) < 0.95
    assert report.survived.tolist() == expected


def test_a_thousand_classes_in_bounded_batches():
    linear, x, sizes = nn.Linear(64, 1000, bias=False), 0.2 + 0.6 * torch.rand(60, 1, 8, 8), []
    model = Then(linear, before=lambda x: sizes.append(len(x)) or x.flatten(1) - 0.5)
    z = model(x).detach()
    y = z.argmax(dim=1)
    gains = 0.003 * (linear.weight[None] - linear.weight[y][:, None]).abs().sum(dim=2)
    expected = (z + gains).argmax(dim=1) == y
    sizes.clear()
    assert torch.equal(audit(model, x, y, eps=0.003, batch_size=16).survived, expected)
    assert 10 < expected.sum() < 50
    assert max(sizes) == 16


@pytest.mark.parametrize(("norm", "order", "eps"), [("linf", torch.inf, 0.1), ("l2", 2, 0.5)])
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


@pytest.mark.parametrize("scale", [100, 1e-3])
def test_logit_scale_does_not_move_the_worst_case(trained, digits, scale):
    model, (x, y) = trained("cross-entropy"), digits.test.tensors()
    plain, scaled = (audit(m, x, y, eps=0.1) for m in (model, Then(model, lambda z: scale * z)))
    assert abs(plain.robust - scaled.robust) < 0.01


def test_logit_scale_does_fool_stock_pgd(trained, images):
    model = Then(trained("cross-entropy"), lambda z: 100 * z).eval()
    stock = accuracy(model, attack(model, *images, "pgd", eps=0.1), images[1])
    assert stock > audit(model, *images, eps=0.1).robust + 0.3


def test_as_strong_as_reference_autoattack(trained, images):
    model, (x, y) = trained("gccs"), (part[:30] for part in images)
    reference = accuracy(model, perturb(AutoAttack(), model, x, y, Threat(Linf(), 0.1)), y)
    assert 0 < audit(model, x, y, eps=0.1).robust <= reference


def test_curves_never_rise_and_never_attack_twice(trained, images):
    budgets = [0.12, 0.0, 0.06, 0.09]
    largest, zero, small, middle = curve(trained("gccs"), *images, eps=budgets)
    assert [report.eps for report in (largest, zero, small, middle)] == budgets
    assert zero.clean == zero.robust > small.robust > middle.robust > largest.robust
    assert not (largest.survived & ~small.survived).any()
    broken = ~small.survived
    assert torch.equal(largest.adversarial[broken], small.adversarial[broken])


def test_compare_pairs_the_same_images(trained, images):
    plain, robust = (audit(trained(n), *images, eps=0.12) for n in ("cross-entropy", "pgd-at"))
    gain = compare(robust, plain)
    assert gain.difference == pytest.approx(robust.robust - plain.robust)
    assert 0 < gain.interval[0] < gain.difference < gain.interval[1]
    assert gain.p_value < 0.01
    other = audit(trained("pgd-at"), images[0].flip(0), images[1].flip(0), eps=0.12)
    with pytest.raises(ValueError, match="same images"):
        compare(other, plain)


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda z: z * torch.nan, "NaN"),
        (lambda z: z[:, :, None], "tensor of logits"),
        (lambda z: z.argmax(dim=1), "torch.int64"),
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
        ({"eps": 0.1, "norm": "l1"}, "linf, l2"),
        ({"eps": 0.1, "surrogate": tiny_network(3)}, "3 classes"),
    ],
)
def test_bad_options(images, options, message):
    with pytest.raises(ValueError, match=message):
        audit(tiny_network(), *images, **options)
