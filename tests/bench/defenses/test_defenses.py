import pytest
import torch
from scipy.spatial.distance import pdist
from torch import nn
from torch.nn.functional import cross_entropy

from gccs_bench import audit
from gccs_bench.defenses.defense import Defense
from gccs_bench.defenses.parts import PARTS, Context
from gccs_plugin import GCCSLoss


@pytest.fixture
def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(4, 3))


def penalty(name, model, x, y):
    with_it, without = (
        Defense.parse(n).loss(Context(0.1, attack_steps=10))(model, x, y)
        for n in (name, "cross-entropy")
    )
    return (with_it - without).item()


def many_images():
    return 0.2 + 0.6 * torch.rand(20_000, 1, 2, 2), torch.randint(3, (20_000,))


def test_jacobian_estimates_the_frobenius_norm(linear):
    expected = 0.5 / 2 * linear[1].weight.square().sum().item()
    assert penalty("jacobian=0.5", linear, *many_images()) == pytest.approx(expected, rel=0.02)


def test_cross_lipschitz_estimates_the_sum_over_pairs(linear):
    rows = linear[1].weight
    expected = 2 / 3**2 * (rows[:, None] - rows[None]).square().sum().item()
    assert penalty("cross-lipschitz=2", linear, *many_images()) == pytest.approx(expected, rel=0.02)


def test_input_gradient_is_each_samples_own(linear):
    x, y = many_images()
    gradients = (linear(x).softmax(dim=1) - torch.eye(3)[y]) @ linear[1].weight
    expected = 3 * gradients.square().sum(dim=1).mean().item()
    assert penalty("input-gradient=3", linear, x, y) == pytest.approx(expected, rel=1e-4)


def test_pgd_at_trains_on_the_worst_case():
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    x, y = many_images()[0][:50], torch.zeros(50).long()
    worst = x + 0.1 * (model[1].weight[1] - model[1].weight[0]).sign().view(2, 2)
    loss = Defense.parse("pgd-at").loss(Context(0.1, attack_steps=10))(model, x, y)
    assert loss.item() == pytest.approx(cross_entropy(model(worst), y).item())


def test_trades_adds_the_divergence_at_a_corner():
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2, bias=False))
    model[1].weight.data = torch.tensor([[1.0, -1, 2, -2], [0, 0, 0, 0]])
    x, y = torch.full((50, 1, 2, 2), 0.5), torch.zeros(50).long()
    # The logit gap moves from 0 to ±0.6, so KL(½ ‖ sigmoid 0.6) = log cosh 0.3.
    expected = 6 * torch.tensor(0.3).cosh().log().item()
    assert penalty("trades", model, x, y) == pytest.approx(expected, rel=1e-3)


def test_mmc_centres_are_equiangular_with_the_given_norm():
    z = torch.zeros(4, 4, requires_grad=True)
    PARTS["mmc"](10).criterion(Context(0))(z, torch.arange(4)).backward()
    centres = -z.grad * 4 * 10
    assert centres.norm(dim=1).tolist() == pytest.approx([10] * 4)
    assert 1 - pdist(centres.numpy(), "cosine") == pytest.approx(-1 / 3, abs=1e-6)


def test_parts_compose(linear):
    x, y = many_images()
    total = Defense.parse("gccs+jacobian=2").loss(Context(0.1))(linear, x, y) - GCCSLoss()(
        linear(x), y
    )
    assert total.item() == pytest.approx(linear[1].weight.square().sum().item(), rel=0.02)


@pytest.mark.parametrize("name", ["jacobian=0.1", "input-gradient", "pgd-at", "trades"])
@pytest.mark.slow
def test_each_baseline_is_more_robust_than_cross_entropy(trained, images, name):
    models = trained("cross-entropy"), trained(name)
    plain, defended = (audit(model, *images, eps=0.1, effort="quick") for model in models)
    assert defended.robust > plain.robust + 0.1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("jacobain", "Choose from"),
        ("gccs:finetuned", ":fine-tuned"),
        ("gccs+mmc", "more than one"),
        ("gccs-robust+pgd-at", "its own objective and adversary"),
        ("gce=2", "up to 1"),
        ("balanced-softmax=1", "no setting"),
        ("trades=much", "positive number"),
        ("trades=-1", "positive number"),
        ("no_such_module:loss", "Cannot import"),
    ],
)
def test_bad_names(text, message):
    with pytest.raises(ValueError, match=message):
        Defense.parse(text)
