import math
from functools import partial

import pytest
import torch
from torch import nn

import gccs_bench
import gccs_plugin
from gccs_bench.cli import main
from gccs_plugin import GCCSLoss, robust_loss
from processes import two_ranks
from support import Then, tiny_network


@pytest.fixture
def batch():
    return torch.rand(24, 1, 8, 8), torch.arange(4).repeat(6)


@pytest.fixture
def model():
    return gccs_plugin.wrap(tiny_network(4), 4)


@pytest.fixture
def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 4))


def seeded_loss(*arguments, **options):
    torch.manual_seed(1)
    return robust_loss(*arguments, **options).item()


def inputs_seen(model, x, y, **options):
    seen = []
    model.register_forward_pre_hook(lambda net, args: seen.append((args[0].detach(), net.training)))
    robust_loss(model, GCCSLoss(), x, y, **options)
    return seen


def test_the_documented_formula(linear, batch):
    x, y = batch
    added = 0
    for z, label in zip(linear(x).tolist(), y.tolist(), strict=True):
        own = z.pop(label)
        overshoot = math.log(sum(math.exp(2 * competitor) for competitor in z)) / 2 - own
        added += ((own - 7) ** 2 / 7 + 3 / (1 + math.exp(-overshoot))) / len(y)
    expected = GCCSLoss()(linear(x), y).item() + added
    assert seeded_loss(linear, GCCSLoss(), x, y, eps=0, wall_weight=3) == pytest.approx(expected)


@pytest.mark.parametrize("options", [{"steps": 5}, {"steps": 5, "method": "walls"}])
def test_the_attack_reaches_a_linear_models_worst_case(batch, options):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    x, y = batch[0], batch[1] % 2
    towards_the_competitor = (model[1].weight[1 - y] - model[1].weight[y]).sign().view_as(x)
    trained_on, _ = inputs_seen(model, x, y, eps=0.1, **options)[-1]
    torch.testing.assert_close(trained_on, (x + 0.1 * towards_the_competitor).clamp(0, 1))


def test_the_default_takes_long_steps_for_some_images_and_short_ones_for_others(batch):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    x, y = batch[0], batch[1] % 2
    uphill = (model[1].weight[1 - y] - model[1].weight[y]).sign().view_as(x)
    start, after_one, _, trained_on = (seen for seen, _ in inputs_seen(model, x, y, eps=0.1))

    def moved(distance):
        return (start + 0.1 * distance * uphill).clamp(x - 0.1, x + 0.1).clamp(0, 1)

    is_long = torch.isclose(after_one, moved(1.25)).flatten(1).all(dim=1).view(-1, 1, 1, 1)
    assert 0 < is_long.sum() < len(x)
    torch.testing.assert_close(after_one, moved(1.25).where(is_long, moved(0.5)))
    torch.testing.assert_close(trained_on, moved(2.5).where(is_long, moved(1.5)))


def test_three_steps_in_eval_mode_then_one_training_pass(model, batch):
    x, y = batch
    seen = inputs_seen(model, x, y, eps=0.1)
    assert [training for _, training in seen] == [False, False, False, True]
    for moved, _ in seen:
        assert 0.09 < (moved - x).abs().max() <= 0.1 + 1e-6
        assert 0 <= moved.min() <= moved.max() <= 1
    assert model.backbone[1].num_batches_tracked == 1
    assert all(weight.grad is None for weight in model.parameters())
    assert not x.requires_grad


@pytest.mark.parametrize("options", [{"norm": "l2"}, {"method": "trades"}])
def test_the_short_attack_is_only_for_what_it_was_measured_on(model, batch, options):
    modes = [training for _, training in inputs_seen(model, *batch, eps=0.1, **options)]
    assert modes.count(False) >= 7


def test_the_default_is_the_criterion_alone(linear, batch):
    x, y = batch
    expected = GCCSLoss()(linear(x), y).item()
    assert seeded_loss(linear, GCCSLoss(), x, y, eps=0) == pytest.approx(expected)


@pytest.mark.parametrize("method", ["pgd-at", "walls"])
def test_it_scales_with_the_targets(linear, batch, method):
    larger = Then(linear, after=lambda z: 10 * z), GCCSLoss(target_mean=70, target_std=1)
    expected = 10 * seeded_loss(linear, GCCSLoss(), *batch, eps=0.1, method=method)
    assert seeded_loss(*larger, *batch, eps=0.1, method=method) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("method", ["pgd-at", "walls"])
def test_ignored_and_weightless_classes_take_no_part(linear, batch, method):
    (x, y), loss = batch, partial(seeded_loss, method=method)
    expected = pytest.approx(loss(linear, GCCSLoss(), x[y != 3], y[y != 3], eps=0))
    weighted = GCCSLoss(weight=torch.tensor([2.0, 2, 2, 0]))
    assert loss(linear, weighted, x, y, eps=0) == expected
    assert loss(linear, GCCSLoss(), x, y.where(y != 3, -100), eps=0) == expected


def test_label_smoothing_moves_the_optimum_of_every_term():
    y = torch.arange(4)
    z = (7 * (0.8 * torch.eye(4) + 0.05)).requires_grad_()
    model = Then(nn.Flatten(), after=lambda flat: z + 0 * flat)
    criterion = GCCSLoss(label_smoothing=0.2)
    robust_loss(model, criterion, torch.rand(4, 1, 2, 2), y, eps=0.1, wall_weight=0).backward()
    assert z.grad.abs().max() < 1e-6


def test_under_autocast_and_no_grad(model, batch):
    expected = seeded_loss(model.eval(), model.criterion(), *batch, eps=0.1)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert seeded_loss(model, model.criterion(), *batch, eps=0.1) == pytest.approx(
            expected, rel=0.01
        )


def test_the_weights_get_gradients_under_autocast(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        loss = robust_loss(model, model.criterion(), *batch, eps=0.1)
    loss.backward()
    assert all(weight.grad.isfinite().all() and weight.grad.any() for weight in model.parameters())


def test_ranks_stay_in_step(in_tmp):
    (in_tmp / "ranks.py").write_text("""
import torch, gccs_plugin
from torch import distributed, nn
distributed.init_process_group("gloo")
torch.manual_seed(distributed.get_rank())
layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, 3)
wrapped = gccs_plugin.wrap(nn.Sequential(*layers), 3)
model = nn.parallel.DistributedDataParallel(wrapped)
for options in ({}, {"method": "trades"}, {"method": "pgd-at", "awp": 0.01}, {"method": "walls"}):
    x, y = torch.rand(12, 1, 4, 4), torch.randint(3, (12,))
    gccs_plugin.robust_loss(model, wrapped.criterion(), x, y, eps=0.1, **options).backward()
mine = torch.cat([weight.grad.flatten() for weight in model.parameters()])
both = [torch.empty_like(mine) for _ in range(2)]
distributed.all_gather(both, mine)
print(f"agree={torch.equal(*both) and bool(mine.any())}")
distributed.destroy_process_group()
""")
    statuses, printed = two_ranks("ranks")
    assert statuses == [0, 0] and all("agree=True" in text for text in printed), printed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.randn(24, 1, 8, 8)}, "normalize="),
        ({"x": torch.full((24, 1, 8, 8), torch.nan)}, r"lie in \[0, 1\]"),
        ({"x": torch.ones(24, 1, 8, 8, dtype=torch.uint8)}, "uint8"),
        ({"y": torch.full((24, 4), 0.5)}, "soft labels"),
        ({"y": torch.zeros(3).long()}, "24 labels"),
        ({"x": torch.ones(0, 1, 8, 8), "y": torch.zeros(0).long()}, "empty"),
        ({"method": "pgd"}, "pgd-at"),
        ({"criterion": nn.CrossEntropyLoss}, "must be a loss"),
        ({"y": torch.full((24,), 4)}, "from 0 to 3"),
        ({"y": torch.ones(24)}, "integer"),
        ({"eps": 8}, "8/255"),
        ({"eps": -0.1}, "eps"),
        ({"steps": 0}, "steps"),
        ({"wall_weight": math.nan}, "wall_weight"),
        ({"criterion": nn.CrossEntropyLoss(), "method": "walls"}, "CrossEntropyLoss"),
        ({"criterion": GCCSLoss(rescale=False), "method": "walls"}, "rescale=True"),
        ({"criterion": GCCSLoss(reduction="sum"), "method": "walls"}, "reduction='mean'"),
    ],
)
def test_bad_input(model, batch, change, message):
    arguments = {"criterion": GCCSLoss(), "x": batch[0], "y": batch[1], "eps": 0.1} | change
    with pytest.raises((ValueError, TypeError), match=message):
        robust_loss(model, **arguments)
    assert all(part.training for part in model.modules())


@pytest.mark.slow
def test_the_command_saves_a_robust_gccs_model(tmp_path, trained, images):
    path = tmp_path / "robust.safetensors"
    assert main(["train", "--defense=gccs-robust", "--epochs=12", f"--out={path}"]) == 0
    model = gccs_plugin.load(path, backbone=trained("gccs").backbone)
    ours, plain = (gccs_bench.audit(net, *images, eps=0.1) for net in (model, trained("gccs")))
    assert ours.robust > plain.robust + 0.1
    assert not ours.warnings
