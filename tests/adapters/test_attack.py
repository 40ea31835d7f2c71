import sys

import pytest
import torch
from torch import nn

import linear
from gccs_adapters import attack
from gccs_adapters.attacks.base import perturb
from gccs_adapters.attacks.by_name import BY_TOOLKIT
from gccs_adapters.checks import Threat
from gccs_plugin.adversarial.norms import L0, L2, Linf
from support import Then, accuracy, everything_about, tiny_network

TOOLKITS = ["art", "torchattacks"]
OPTIONS = {"pgd": {"eps": 0.15}, "tgsm": {"eps": 0.2}, "jsma": {"pixel_budget": 0.2}}


@pytest.mark.parametrize(("name", "options"), [("pgd", {"random_start": False}), ("tgsm", {})])
@pytest.mark.parametrize("defense", ["gccs", "cross-entropy"])
def test_toolkits_agree(trained, images, defense, name, options):
    model = trained(defense)
    art, other = (attack(model, *images, name, toolkit=t, eps=0.1, **options) for t in TOOLKITS)
    # Rounding can flip the sign of a gradient near zero, and so an image's whole path.
    assert ((art - other).abs().amax(dim=(1, 2, 3)) < 1e-5).float().mean() >= 0.9
    assert accuracy(model, art, images[1]) == pytest.approx(
        accuracy(model, other, images[1]), abs=0.011
    )


@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_pgd_reaches_a_linear_models_optimum(toolkit):
    linear, x, y = nn.Linear(16, 2), torch.rand(10, 1, 4, 4), torch.zeros(10).long()
    best = (x + 0.1 * (linear.weight[1] - linear.weight[0]).sign().view(4, 4)).clamp(0, 1)
    found = attack(nn.Sequential(nn.Flatten(), linear), x, y, "pgd", toolkit=toolkit, eps=0.1)
    torch.testing.assert_close(found, best)


@pytest.mark.parametrize("toolkit", TOOLKITS)
@pytest.mark.parametrize("name", OPTIONS)
def test_attacks_work_and_leave_no_trace(trained, images, name, toolkit):
    model, (x, y) = trained("gccs").train(), (part[:20] for part in images)
    model.backbone.features[2].eval().requires_grad_(False)
    model.backbone.head.bias.grad = torch.ones(10)
    before, original = everything_about(model), x.clone()
    with torch.inference_mode():
        found = attack(model, x, y, name, toolkit=toolkit, batch_size=8, **OPTIONS[name])
    assert everything_about(model) == before
    assert torch.equal(x, original)
    assert accuracy(model.eval(), found, y) < accuracy(model, x, y) - 0.2


@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_targets_are_aimed_at(trained, images, toolkit):
    model = trained("cross-entropy")
    found = attack(model, *images, "tgsm", toolkit=toolkit, eps=0.4, target=3)
    assert (model.predict(found) == 3).float().mean() > 0.6


@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_jsma_uses_its_budget_and_no_more(trained, images, toolkit):
    x, y = (part[:10] for part in images)
    found = attack(trained("gccs"), x, y, "jsma", toolkit=toolkit, pixel_budget=0.1)
    assert (found != x).flatten(1).sum(dim=1).max() == 6


def test_drawn_targets_are_never_the_true_class():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3))
    model[1].weight.data = 10 * torch.eye(3, 16)
    x, y = torch.full((60, 1, 4, 4), 0.5), torch.arange(60) % 3
    first, same, other = (attack(model, x, y, "tgsm", eps=0.3, seed=seed) for seed in (1, 1, 2))
    assert accuracy(model, first, y) == 0
    assert torch.equal(first, same) and not torch.equal(first, other)


@pytest.mark.parametrize("toolkit", TOOLKITS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float32])
def test_other_dtypes_and_layouts(toolkit, dtype):
    model = tiny_network(channels=3).to(dtype=dtype, memory_format=torch.channels_last)
    x = torch.rand(4, 3, 8, 8).to(dtype=dtype, memory_format=torch.channels_last)
    found = attack(model, x, torch.arange(4), "pgd", toolkit=toolkit, eps=0.5, norm="l2")
    assert (found - x).flatten(1).norm(dim=1).tolist() == pytest.approx([0.5] * 4, abs=0.03)
    assert model[0].weight.dtype == dtype


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"eps": 8}, "8/255"),
        ({"eps": None}, "needs eps"),
        ({"eps": float("nan")}, "finite"),
        ({"name": "jsma"}, "takes no eps"),
        ({"name": "pdg"}, "pgd, tgsm, jsma"),
        ({"toolkit": "foolbox"}, "art, torchattacks"),
        ({"x": torch.full((2, 1, 8, 8), -0.4)}, r"\[0, 1\]"),
        ({"x": torch.zeros(2, 1, 8, 8).byte()}, "255"),
        ({"x": torch.zeros(0, 1, 8, 8)}, "empty"),
        ({"y": torch.tensor([0, 10])}, "from 0 to 9"),
        ({"y": torch.tensor([0])}, "one for each image"),
        ({"name": "tgsm", "target": 10}, "Targets"),
        ({"y": None}, "Labels are needed"),
        ({"model": Then(tiny_network(), lambda z: z * torch.nan)}, "NaN"),
        ({"model": Then(tiny_network(), torch.Tensor.detach)}, "no gradient"),
    ],
)
def test_bad_input(change, message):
    good = {"model": tiny_network(), "x": torch.rand(2, 1, 8, 8), "y": torch.tensor([0, 1])}
    with pytest.raises(ValueError, match=message):
        attack(**(good | {"name": "pgd", "eps": 0.1} | change))


@pytest.mark.parametrize(
    ("shift", "norm", "budget"),
    [(0.11, Linf, 0.1), (0.1, L2, 0.3), (0.1, L0, 15), (0.6, Linf, 1)],
)
def test_a_result_outside_the_budget_is_caught(shift, norm, budget):
    x = torch.full((1, 1, 4, 4), 0.5)
    with pytest.raises(RuntimeError, match="the toolkit"):
        Threat(norm(), budget).check(x + shift, x, "the toolkit")


def test_missing_torchattacks_gives_the_install_command(images, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchattacks", None)
    with pytest.raises(ModuleNotFoundError, match="pip install"):
        attack(tiny_network(), *images, "pgd", toolkit="torchattacks", eps=0.1)


@pytest.mark.parametrize(
    ("toolkit", "name", "options", "threat", "classes"),
    [
        ("art", "SaliencyMapMethod", {"theta": 1.0}, Threat(L0(), 20), 10),
        ("art", "AutoAttack", {"targeted": True}, Threat(Linf(), 0.3), 4),
        ("art", "FastGradientMethod", {"targeted": True}, Threat(Linf(), 0.3), 10),
        ("torchattacks", "JSMA", {}, Threat(L0(), 20), 3),
    ],
)
def test_an_attack_by_name_gets_the_labels_that_it_expects(toolkit, name, options, threat, classes):
    model, x = linear.build(classes), torch.rand(8, 1, 8, 8)
    model[1].bias.data -= model(x).mean(dim=0).detach()
    y = model(x).argmax(dim=1)
    assert (
        accuracy(model, perturb(BY_TOOLKIT[toolkit](name, options), model, x, y, threat), y) < 0.3
    )


@pytest.mark.parametrize("toolkit", BY_TOOLKIT)
def test_autoattack_on_two_classes_is_refused_before_any_training(toolkit):
    with pytest.raises(ValueError, match="classes or more"):
        BY_TOOLKIT[toolkit]("AutoAttack", {}).check(2)
