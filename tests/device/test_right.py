"""Every public call and command, against what it gives on the CPU."""

import copy
import json

import pytest
import timm
import torch
from torch import nn

import gccs_adapters
import gccs_bench
import gccs_plugin
import linear
from gccs_bench.cli import main
from gccs_bench.defenses.defense import Defense
from gccs_bench.defenses.parts import PARTS, Context
from gccs_bench.training.augmentation import augment
from linear import EPS, X, Y
from support import Recurrent, Then, accuracy, results_in, save_images, tiny_network


def test_the_simulation_is_strict(device, toy):
    x = torch.rand(4, 1, 8, 8).to(device)
    with pytest.raises(RuntimeError, match="same device"):
        x + x.cpu()
    with pytest.raises(TypeError, match="float64"):
        x.double()
    toy.WAITS.clear()
    float(x.sum()), x[x > 0.5], x[torch.arange(2)], torch.ones(2).to(device)
    torch.ones(2).to(device, non_blocking=True) * x.sum()
    assert len(toy.WAITS) == 4


@pytest.mark.parametrize(
    "options",
    [{}, {"covariance": "full"}, {"weight": torch.rand(10).double(), "cross_entropy": 1}],
)
@pytest.mark.parametrize("labels_there", [False, True])
def test_the_loss(device, options, labels_there):
    criterion, here = gccs_plugin.GCCSLoss(**options), torch.randn(50, 10).requires_grad_()
    there = here.detach().to(device).requires_grad_()
    losses = criterion(here, Y), criterion(there, Y.to(device) if labels_there else Y)
    for loss in losses:
        loss.backward()
    torch.testing.assert_close(there.grad.cpu(), here.grad, rtol=1e-3, atol=1e-5)


def test_bad_input_never_trains(device, toy, monkeypatch):
    """On CUDA the assert would end the process's use of the GPU."""
    model = gccs_plugin.wrap(tiny_network(), 10).to(device)
    criterion, x, y = model.criterion(), X.to(device), Y.to(device)
    steps = {
        "from 0 to 9": lambda: criterion(model(x), y + 1),
        "sum to 1": lambda: criterion(model(x), torch.ones(50, 10, device=device)),
        "class indices": lambda: gccs_plugin.robust_loss(model, criterion, x, y - 1, eps=0.1),
        "must lie in": lambda: gccs_plugin.robust_loss(model, criterion, 2 * x, y, eps=0.1),
    }
    for message, step in steps.items():
        with pytest.raises(RuntimeError, match=message):
            step()
    monkeypatch.setattr(torch, "_assert_async", lambda *_: None)  # As on MPS.
    for step in steps.values():
        assert torch.autograd.grad(step(), model.backbone[0].weight)[0].isnan().all()


def test_a_wrapped_model_takes_images_from_the_host(device, tmp_path):
    there = gccs_plugin.wrap(tiny_network().to(device), 10, normalize=(0.3, 0.4))
    gccs_plugin.robust_loss(there, there.criterion(), X, Y, eps=0.1).backward()
    there.calibrate((X, Y))
    gccs_plugin.save(there, tmp_path / "model")
    here = gccs_plugin.load(tmp_path / "model", backbone=tiny_network().to(device))
    for name in ("predict_proba", "ood_score"):
        expected = getattr(here, name)(X)
        torch.testing.assert_close(getattr(there, name)(X), expected, rtol=0.02, atol=0.02)
        torch.testing.assert_close(getattr(here, name)(X.to(device)).cpu(), expected)
    assert there.predict(X, abstain=0.1).is_cpu
    assert there.head.margin(there(X.to(device)), Y).shape == (50,)


def test_a_stock_backbone_is_rebuilt_from_a_devices_checkpoint(device, tmp_path):
    model = gccs_plugin.wrap(
        timm.create_model("test_resnet").to(device), 3, input_shape=(3, 32, 32)
    )
    gccs_plugin.save(model, tmp_path / "model")
    for name, value in gccs_plugin.load(tmp_path / "model").state_dict().items():
        assert torch.equal(value, model.state_dict()[name].cpu())


@pytest.mark.parametrize("toolkit", ["art", "torchattacks"])
@pytest.mark.parametrize(
    ("name", "options"),
    [("pgd", {"eps": EPS, "random_start": False}), ("tgsm", {"eps": EPS}), ("jsma", {})],
)
@pytest.mark.parametrize("images_there", [False, True])
def test_the_stock_attacks(device, toolkit, name, options, images_there):
    model, x, y = linear.trained(), X[:6], Y[:6]
    expected = gccs_adapters.attack(model, x, y, name, toolkit=toolkit, **options)
    x = x.to(device) if images_there else x
    found = gccs_adapters.attack(model.to(device), x, y, name, toolkit=toolkit, **options)
    assert found.device == x.device and model[1].weight.device == device
    assert ((found.cpu() - expected).abs() > 1e-5).float().mean() < 0.02


def test_art_trains_the_model_where_it_is(device):
    model = gccs_plugin.wrap(linear.build(), 10).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    estimator = gccs_adapters.to_art(model, (1, 8, 8), optimizer=optimizer)
    estimator.fit(X.numpy(), Y.numpy(), nb_epochs=30)
    assert (estimator.predict(X.numpy()).argmax(axis=1) == Y.numpy()).mean() > 0.9
    assert estimator.device == model.backbone[1].weight.device == device


@pytest.mark.parametrize(("norm", "eps"), [("linf", EPS), ("l2", 0.6), ("l1", 2), ("l0", 2)])
@pytest.mark.parametrize(("model_there", "images_there"), [(1, 0), (1, 1), (0, 1)])
def test_the_audit(device, tmp_path, norm, eps, model_there, images_there):
    options = {"eps": eps, "norm": norm, "effort": "quick"}
    expected = gccs_bench.audit(linear.trained(), X, Y, **options)
    model = linear.trained().to(device if model_there else "cpu")
    x, y = (one.to(device if images_there else "cpu") for one in (X, Y))
    report = gccs_bench.audit(model, x, y, **options)
    report.save(tmp_path)
    assert torch.equal(report.survived, expected.survived) and not report.warnings
    assert report.adversarial.device == x.device


@pytest.mark.parametrize(
    "before", [lambda x: x + 0.1 * torch.randn_like(x), lambda x: (x * 255).round() / 255]
)
def test_random_and_masked_models_repeat_with_their_seed(device, short_search, before):
    model, x = Then(linear.trained(), before=before).to(device), X[:12].to(device)
    backend = torch.get_device_module(device)
    reports = []
    for _ in range(2):
        torch.rand(1, device=device)
        state = backend.get_rng_state(device)
        reports.append(gccs_bench.audit(model, [(x, Y[:12])], eps=0.2, effort="quick"))
        assert torch.equal(backend.get_rng_state(device), state)
    assert torch.equal(reports[0].adversarial, reports[1].adversarial)
    assert reports[0].robust < reports[0].clean - 0.3


def test_no_other_devices_generator_is_touched(device, toy):
    gccs_bench.audit(linear.trained(), X, Y, eps=0)
    assert not toy.GENERATORS_TOUCHED
    gccs_adapters.attack(linear.trained().to(device), X, Y, "pgd", eps=EPS)
    assert {0} == toy.GENERATORS_TOUCHED


@pytest.mark.parametrize("layer", [nn.Conv2d(1, 2, 8), nn.Linear(64, 2)])
def test_tf32_decides_no_example(device, layer):
    """The two outputs differ only in bits that TF32 drops."""
    model = nn.Sequential(*[nn.Flatten()] * isinstance(layer, nn.Linear), layer, nn.Flatten())
    layer.weight.data[0], layer.weight.data[1], layer.bias.data[:] = 1, 1 + 2**-13, 0
    torch.set_float32_matmul_precision("high")
    try:
        report = gccs_bench.audit(model.to(device), X, torch.ones(50), eps=0.01, effort="quick")
        assert report.robust == 1 and torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_recurrent_model(device):
    model = Recurrent().to(device).eval()
    y = model(X.to(device)).argmax(dim=1)
    expected, report = (
        gccs_bench.audit(one, X, y, eps=0.3, effort="quick").by_attack["targeted"]
        for one in (copy.deepcopy(model).cpu(), model)
    )
    assert report == pytest.approx(expected, abs=0.05) and report < 0.9
    Defense.parse("pgd-at+jacobian").loss(Context(0.1))(model.train(), X.to(device), y).backward()


@pytest.mark.parametrize("name", [name.replace("awp", "pgd-at+awp") for name in PARTS])
def test_every_defense_takes_a_step(device, name):
    model, counts = tiny_network(), Y.bincount()
    losses = [
        Defense.parse(name).loss(Context(1e-4, attack_steps=1, class_counts=counts.to(place)))(
            copy.deepcopy(model).to(place), X.to(place), Y.to(place)
        )
        for place in ("cpu", device)
    ]
    losses[1].backward()
    assert losses[1].item() == pytest.approx(losses[0].item(), rel=0.1)


def test_the_commands(device, in_tmp, short_search, digits, gccs_audit):
    there = [f"--device={device.type}", "--deterministic"]
    save_images("photos", *digits.train.sample(300).tensors())
    data = ["--dataset=photos", "--epochs=4", "--batch-size=20", "--augmentation=crop"]
    assert main(["train", *data, *there, "--best-epoch", "--out=model"]) == 0
    x, y = digits.test.sample(30).tensors()
    clean = accuracy(gccs_bench.load("model"), x, y)
    report = gccs_audit("model", "--dataset=digits", "--attack-images=30", "--effort=quick", *there)
    assert report.report["clean"] == pytest.approx(clean) and clean > 0.4

    rows = ["--defenses=gccs:fine-tuned", "--checkpoint=model", "--tuning=never", "--effort=quick"]
    sizes = ["--attack-images=10", "--jsma-images=3", "--curve-images=0"]
    assert main(["table", *data, *there, *rows, *sizes, "--out=table"]) == 0
    runs = results_in("table")["runs"]
    assert len(runs) == 2 and all("CPU" not in run["environment"] for run in runs)
    assert all("worst_case" in run["outcomes"] for run in runs)


def test_hardening(device, in_tmp, digits):
    save_images("photos", *digits.train.sample(300).tensors())
    assert main(["train", "--dataset=photos", "--epochs=6", "--device=cpu", "--out=model"]) == 0
    flags = [
        "--dataset=photos",
        "--eps=0.1",
        "--epochs=9",
        "--learning-rate=0.01",
        "--effort=quick",
    ]
    flags += ["--max-clean-drop=1", "--attack-images=20", f"--device={device.type}"]
    assert main(["harden", "model", *flags, "--out=hard"]) == 0
    validation = json.loads((in_tmp / "hard/hardening.json").read_text())["validation"]
    assert validation["chosen"]["clean"] > 0.7
    assert validation["chosen"]["robust"] > validation["original"]["robust"]


def test_warps_are_the_same_as_on_the_cpu(device):
    x = torch.rand(4, 3, 16, 16)
    here, there = (
        augment(images, "warp-flip", torch.Generator().manual_seed(0))
        for images in (x, x.to(device))
    )
    torch.testing.assert_close(there.cpu(), here, atol=1e-3, rtol=0)
