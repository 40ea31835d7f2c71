import json
import os

import pytest
import safetensors.torch
import timm
import torch
import torchvision
from safetensors import safe_open
from torch import nn

import gccs_bench
from gccs_plugin import Simplex, load, save, wrap
from gccs_plugin._support import recipes
from support import ROOT, tiny_network

DATA = ROOT / "tests" / "data"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def stock_file(path):
    save(wrap(timm.create_model("test_resnet"), 3), path)
    return path


def rewrite(path, change):
    with safe_open(path, "pt") as file:
        config = json.loads(file.metadata()["gccs_plugin"])
    change(config)
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file(tensors, path, {"gccs_plugin": json.dumps(config)})


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: timm.create_model("test_resnet", in_chans=1), (1, 32, 32)),
        (lambda: timm.create_model("test_vit", img_size=32, patch_size=4), (3, 32, 32)),
        (lambda: timm.create_model("test_convnext", num_classes=0), (3, 32, 32)),
        (torchvision.models.shufflenet_v2_x0_5, (3, 32, 32)),
    ],
)
def test_stock_models_come_back_by_themselves(path, make, shape):
    model, x = wrap(make(), 4, target_mean=5, target_std=0.2), torch.rand(4, *shape)
    model(x)
    save(model, path)
    loaded = load(path)
    assert loaded.simplex == Simplex(4, target_mean=5, target_std=0.2)
    torch.testing.assert_close(loaded(x), model.eval()(x))


def test_ones_own_network_needs_backbone(path):
    model, x = wrap(tiny_network(), 3, normalize=(0.2, 0.3)).eval(), torch.rand(2, 1, 8, 8)
    save(model, path)
    with pytest.raises(ValueError, match="backbone="):
        load(path)
    torch.testing.assert_close(load(path, backbone=tiny_network())(x), model(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda net: setattr(net, "maxpool", nn.Identity()),
        lambda net: setattr(net.conv1[0], "stride", (1, 1)),
        lambda net: setattr(net, "act1", nn.Tanh()),
    ],
    ids=["no pooling", "stride", "activation"],
)
def test_a_changed_stem_never_loads_as_the_stock_one(path, change):
    changed = timm.create_model("test_resnet")
    change(changed)
    model, x = wrap(changed, 3).eval(), torch.rand(2, 3, 32, 32)
    save(model, path)
    with pytest.raises(ValueError, match="backbone="):
        load(path)
    with pytest.raises(ValueError, match="differ"):
        load(path, backbone=timm.create_model("test_resnet"))
    torch.testing.assert_close(load(path, backbone=changed)(x), model(x))


def test_truncated_file(stock_file):
    stock_file.write_bytes(stock_file.read_bytes()[:-100])
    with pytest.raises(ValueError, match="truncated"):
        load(stock_file)


def test_foreign_files(path):
    torch.save({"weight": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="never opened"):
        load(path)
    safetensors.torch.save_file({"weight": torch.ones(1)}, path)
    with pytest.raises(ValueError, match="did not write it"):
        load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config.update(format_version=99), "Upgrade gccs-plugin"),
        (lambda config: config.pop("simplex"), "damaged"),
        (lambda config: config["recipe"].update(name="local-dir:weights"), "registry"),
        (lambda config: config["recipe"].update(library="os"), "does not build"),
        (
            lambda config: config["recipe"]["arguments"].update(checkpoint_path="a"),
            "does not build",
        ),
    ],
)
def test_untrustworthy_configs(stock_file, change, message):
    rewrite(stock_file, change)
    with pytest.raises(ValueError, match=message):
        load(stock_file)


def test_a_failed_write_keeps_the_old_file(stock_file, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    before = stock_file.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        save(wrap(tiny_network(), 3), stock_file)
    assert stock_file.read_bytes() == before
    assert list(stock_file.parent.iterdir()) == [stock_file]


def test_saving_leaves_the_random_state(path):
    model = wrap(timm.create_model("test_resnet"), 3)
    before = torch.get_rng_state()
    save(model, path)
    assert torch.equal(torch.get_rng_state(), before)


def test_format_1_still_loads(images):
    model = load(DATA / "format-1.safetensors", backbone=tiny_network())
    assert (model.predict(images[0]) == images[1]).sum() > 85


def test_format_1_from_gccs_train_still_loads(images):
    model = gccs_bench.load(DATA / "format-1-baseline.safetensors")
    assert (model.class_names, model.input_shape) == (tuple("0123456789"), (1, 8, 8))
    assert (model(images[0]).argmax(dim=1) == images[1]).sum() > 85


def test_a_state_dict_holds_all_that_the_decision_depends_on(images):
    model = wrap(tiny_network(), 10, target_mean=30, target_std=0.3, normalize=False)
    model.solve_head(images)
    model.calibrate(images)
    fresh = wrap(tiny_network(), 10, normalize=(0.5, 0.2))
    fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    assert fresh.simplex == model.simplex == fresh.half().float().simplex
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh.ood_score(images[0]), model.ood_score(images[0]))
    assert torch.equal(*(one.predict(images[0], abstain=0.3) for one in (fresh, model)))


def test_a_state_dict_without_targets_keeps_the_models_own(images):
    network = tiny_network()
    old = {f"backbone.{name}": value for name, value in network.state_dict().items()}
    model = wrap(tiny_network(), 10, target_mean=30)
    model.load_state_dict(old)
    assert model.simplex.target_mean == 30 and len(old) == len(network.state_dict())
    assert torch.equal(model.eval()(images[0]), network.eval()(images[0]))


def test_saving_a_regnet_builds_no_other_variant(path, monkeypatch):
    built, build = [], recipes.build

    def noted(recipe):
        built.append(recipe["name"])
        return build(recipe)

    monkeypatch.setattr(recipes, "build", noted)
    save(wrap(torchvision.models.regnet_x_400mf(), 3, input_shape=(3, 32, 32)), path)
    assert built == ["regnet_x_400mf"]
