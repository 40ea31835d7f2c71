"""robust_loss with PGD-AT, TRADES and weight perturbation, against closed forms."""

import copy
from functools import partial

import pytest
import torch
from timm.data import Mixup
from timm.loss import SoftTargetCrossEntropy
from torch import nn
from torch.nn.functional import cross_entropy, one_hot

import gccs_plugin
from gccs_bench.defenses.defense import Defense
from gccs_bench.defenses.parts import Context
from gccs_plugin import GCCSLoss, robust_loss
from support import tiny_network


@pytest.fixture
def batch():
    return torch.rand(24, 1, 8, 8), torch.arange(2).repeat(12)


@pytest.fixture
def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 2))


def worst_case(linear, x, y, eps):
    weight = linear[1].weight.detach()
    return (x + eps * (weight[1 - y] - weight[y]).sign().view_as(x)).clamp(0, 1)


def seeded(function, *arguments, **options):
    torch.manual_seed(1)
    return function(*arguments, **options)


@pytest.mark.parametrize(
    "criterion",
    [
        nn.CrossEntropyLoss(label_smoothing=0.9),  # Its own gradient can point the wrong way.
        nn.CrossEntropyLoss(reduction="none"),
        nn.MultiMarginLoss(),
        lambda z, y: (z - one_hot(y)).square().mean(),
        GCCSLoss(reduction="sum", rescale=False),
    ],
)
def test_pgd_at_is_the_criterion_at_a_linear_models_worst_case(linear, batch, criterion):
    x, y = batch
    found = robust_loss(linear, criterion, x, y, eps=0.1, method="pgd-at", steps=7)
    torch.testing.assert_close(found, criterion(linear(worst_case(linear, x, y, 0.1)), y))


def test_a_lone_logit_is_attacked_through_its_criterion(batch):
    (x, y), model = batch, nn.Sequential(nn.Flatten(), nn.Linear(64, 1))
    criterion, labels = nn.BCEWithLogitsLoss(), batch[1][:, None].float()
    towards = model[1].weight.detach().sign().view(1, 1, 8, 8) * (1 - 2 * y).view(-1, 1, 1, 1)
    expected = criterion(model((x + 0.1 * towards).clamp(0, 1)), labels)
    torch.testing.assert_close(robust_loss(model, criterion, x, labels, eps=0.1, steps=7), expected)
    trades = robust_loss(model, criterion, x, labels, eps=0.1, method="trades")
    assert trades > criterion(model(x), labels) + 0.01


def test_trades_is_the_papers_formula(linear, batch):
    (x, y), seen = batch, []
    linear.register_forward_pre_hook(lambda _, images: seen.append(images[0].detach()))
    found = robust_loss(linear, cross_entropy, x, y, eps=0.1, method="trades", beta=3)
    attacked = seen[-1]
    corners = (worst_case(linear, x, one, 0.1) for one in (y, 1 - y))
    assert (
        torch.stack([(attacked - one).abs().amax((1, 2, 3)) for one in corners]).amin(0).max()
        < 1e-6
    )
    p, q = linear(x).softmax(1), linear(attacked).softmax(1)
    expected = cross_entropy(linear(x), y) + 3 * (p * (p / q).log()).sum(1).mean()
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("method", ["walls", "pgd-at", "trades"])
def test_one_hot_labels_are_class_indices(batch, method):
    (x, y), model = batch, gccs_plugin.wrap(tiny_network(2), 2).eval()
    loss = partial(seeded, robust_loss, model, model.criterion(), x, eps=0.1, method=method)
    torch.testing.assert_close(loss(one_hot(y).float()), loss(y))


def test_the_walls_weigh_each_class_of_a_soft_label(batch):
    x, model = batch[0], nn.Sequential(nn.Flatten(), nn.Linear(64, 3))
    p, z = torch.rand(24, 3).softmax(1), model(batch[0])
    others = torch.stack([(2 * z[:, torch.arange(3) != i]).logsumexp(1) / 2 for i in range(3)], 1)
    added = (p * ((z - 7 * p).square() / 7 + 8 * (others - z).sigmoid())).sum(1).mean()
    found = robust_loss(model, GCCSLoss(), x, p, eps=0, method="walls")
    torch.testing.assert_close(found, GCCSLoss()(z, p) + added)


@pytest.mark.parametrize("method", ["pgd-at", "trades"])
def test_timms_mixup_under_autocast(batch, method):
    model = tiny_network(2)
    x, y = Mixup(num_classes=2)(batch[0].round(), batch[1])
    with torch.autocast("cpu", torch.bfloat16):
        loss = robust_loss(model, SoftTargetCrossEntropy(), x, y, eps=0.1, method=method)
    loss.backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())


def test_awp_takes_the_gradient_at_the_perturbed_weights(batch):
    """As the paper has it: perturb a copy in place, and use that copy's gradient."""
    (x, y), model = batch, tiny_network(2)
    twin, before = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    cross_entropy(twin(x), y).backward()
    for weight in twin.parameters():
        if weight.ndim > 1:
            weight.data += 0.05 * weight.data.norm() * weight.grad / weight.grad.norm()
    twin.zero_grad()
    (expected := cross_entropy(twin(x), y)).backward()
    (found := robust_loss(model, cross_entropy, x, y, eps=0, awp=0.05)).backward()
    torch.testing.assert_close(found, expected)
    for (name, ours), theirs in zip(model.named_parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
        assert torch.equal(ours, before[name])
    assert model[1].num_batches_tracked == 1


@pytest.mark.parametrize("awp", [0, 0.02])
@pytest.mark.parametrize(
    ("row", "criterion", "method"),
    [
        ("pgd-at", cross_entropy, "pgd-at"),
        ("trades", cross_entropy, "trades"),
        ("gccs+trades", GCCSLoss(), "trades"),
        ("gccs-robust", GCCSLoss(), None),
    ],
)
def test_the_tables_rows_are_the_same_losses(batch, row, criterion, method, awp):
    model, defense = tiny_network(2), Defense.parse(f"{row}+awp={awp}" if awp else row)
    expected = seeded(defense.loss(Context(0.1)), copy.deepcopy(model), *batch)
    options = {"method": method, "steps": 7} if method else {}
    found = seeded(robust_loss, model, criterion, *batch, eps=0.1, awp=awp, **options)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("row", ["awp", "gccs+awp", "pgd-at+trades+awp"])
def test_awp_needs_one_adversary(row):
    with pytest.raises(ValueError, match="one adversary"):
        Defense.parse(row)
