"""Each baseline against its paper's formula, or a toolkit's version, on a nonlinear network."""

import copy

import numpy as np
import pytest
import torch
import torchattacks
from torch import nn
from torch.nn.functional import cross_entropy

from gccs_bench.defenses.defense import Defense
from gccs_bench.defenses.parts import Context
from gccs_plugin.adversarial.norms import L2
from support import tiny_network

CLASSES = 4


@pytest.fixture
def batch():
    return 0.2 + 0.6 * torch.rand(12, 1, 8, 8), torch.arange(12) % CLASSES


@pytest.fixture
def smooth():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, CLASSES))


def ours(name, model, x, y, **context):
    return Defense.parse(name).loss(Context(0.1, **context))(model, x, y)


def weight_gradient(loss, model):
    parts = torch.autograd.grad(loss, list(model.parameters()))
    return torch.cat([part.flatten() for part in parts])


def assert_same_update(loss, expected, model, tolerance=1e-4, other=None):
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance)
    found, wanted = weight_gradient(loss, model), weight_gradient(expected, other or model)
    assert (found - wanted).norm() < tolerance * wanted.norm()


def jacobians(model, x):
    return torch.func.vmap(torch.func.jacrev(lambda image: model(image[None])[0]))(x).flatten(2)


def test_jacobian_is_hoffmans(smooth, batch):
    x, y = batch
    expected = cross_entropy(smooth(x), y) + 5 / 2 * jacobians(smooth, x).square().sum() / len(x)
    loss = ours("jacobian=5", smooth, x.repeat(3000, 1, 1, 1), y.repeat(3000))
    assert_same_update(loss, expected, smooth, tolerance=0.03)


def test_cross_lipschitz_is_hein_and_andriushchenkos(smooth, batch):
    x, y = batch
    rows = jacobians(smooth, x)
    pairs = (rows[:, :, None] - rows[:, None]).square().sum() / (len(x) * CLASSES**2)
    loss = ours("cross-lipschitz=20", smooth, x.repeat(3000, 1, 1, 1), y.repeat(3000))
    assert_same_update(loss, cross_entropy(smooth(x), y) + 20 * pairs, smooth, tolerance=0.03)


def test_input_gradient_is_ross_and_doshi_velezs(smooth, batch):
    x, y = batch
    one = torch.func.grad(lambda image, label: cross_entropy(smooth(image[None]), label[None]))
    expected = cross_entropy(smooth(x), y) + 9 * torch.func.vmap(one)(x, y).square().sum() / len(x)
    assert_same_update(ours("input-gradient=9", smooth, x, y), expected, smooth)


def test_mmc_has_the_geometry_of_pangs_centres(batch):
    centres = np.zeros((CLASSES, CLASSES))  # The paper's Algorithm 1.
    centres[0, 0] = 1
    for i in range(1, CLASSES):
        for j in range(i):
            centres[i, j] = -(1 + (CLASSES - 1) * centres[i] @ centres[j]) / (CLASSES - 1)
            centres[i, j] /= centres[j, j]
        centres[i, i] = np.sqrt(max(0, 1 - centres[i] @ centres[i]))
    y, z = torch.arange(CLASSES), torch.zeros(CLASSES, CLASSES, requires_grad=True)
    found = -torch.autograd.grad(ours("mmc=10", nn.Identity(), z, y), z)[0] * CLASSES * 10
    assert (found @ found.T).numpy() == pytest.approx(100 * centres @ centres.T, abs=1e-3)
    loss = ours("mmc=10", nn.Identity(), z := torch.randn(CLASSES, CLASSES), y)
    assert 10 * loss.item() == pytest.approx((z - found).square().sum().item() / 2 / CLASSES)


@pytest.fixture
def with_batch_norm():
    """Its running statistics are far from a batch's, so the two modes disagree."""
    model = tiny_network(CLASSES)
    model[1].running_mean.normal_()
    return model, copy.deepcopy(model)


def test_pgd_at_trains_on_torchattacks_pgd(with_batch_norm, batch):
    (model, twin), (x, y) = with_batch_norm, batch
    torch.manual_seed(1)
    moved = torchattacks.PGD(twin, eps=0.1, alpha=0.25 / 7, steps=7)(x, y)
    torch.manual_seed(1)
    assert_same_update(
        ours("pgd-at", model, x, y), cross_entropy(twin(moved), y), model, other=twin
    )


def test_trades_attacks_as_torchattacks_tpgd_does(with_batch_norm, batch):
    # The first gradient is tiny, and in float32 rounding decides some of its signs.
    (model, twin), x, y = (one.double() for one in with_batch_norm), batch[0].double(), batch[1]
    torch.manual_seed(1)
    moved = torchattacks.TPGD(twin, eps=0.1, alpha=0.25 / 7, steps=7)(x)
    p, q = twin(x).softmax(dim=1), twin(moved).softmax(dim=1)
    expected = -p[range(len(y)), y].log().mean() + 6 * (p * (p / q).log()).sum() / len(x)
    torch.manual_seed(1)
    assert_same_update(ours("trades", model, x, y), expected, model, tolerance=0.01, other=twin)
    torch.testing.assert_close(model[1].running_mean, twin[1].running_mean, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["pgd-at", "trades", "gccs-robust=1"])
def test_adversarial_training_keeps_to_l2(smooth, batch, name):
    seen = []
    smooth.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    ours(name, smooth, *batch, norm=L2())
    assert (seen[-1] - batch[0]).flatten(1).norm(dim=1).tolist() == pytest.approx(
        [0.1] * 12, abs=0.01
    )


def test_label_smoothing_is_szegedys(smooth, batch):
    x, y = batch
    targets = 0.8 * torch.eye(CLASSES)[y] + 0.2 / CLASSES
    expected = -(targets * smooth(x).softmax(dim=1).log()).sum() / len(x)
    assert_same_update(ours("label-smoothing=0.2", smooth, x, y), expected, smooth)


def test_balanced_softmax_is_rens(smooth, batch):
    (x, y), counts = batch, torch.tensor([500, 50, 10, 1])
    weighted = counts * smooth(x).exp()
    expected = -(weighted[range(len(y)), y] / weighted.sum(dim=1)).log().mean()
    assert_same_update(
        ours("balanced-softmax", smooth, x, y, class_counts=counts), expected, smooth
    )


def test_gce_is_zhang_and_sabuncus(smooth, batch):
    x, y = batch
    expected = ((1 - smooth(x).softmax(dim=1)[range(len(y)), y] ** 0.7) / 0.7).mean()
    assert_same_update(ours("gce", smooth, x, y), expected, smooth)
    z = torch.tensor([[-500.0, 500]], requires_grad=True)
    assert torch.autograd.grad(ours("gce", nn.Identity(), z, y[:1]), z)[0].isfinite().all()
