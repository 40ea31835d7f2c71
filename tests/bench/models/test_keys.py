"""Files whose keys are not quite the network's, and names that two libraries share."""

import re

import numpy as np
import peft
import pytest
import safetensors.torch
import timm
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torchvision import models

from gccs_bench.models.files import ModelOptions
from gccs_bench.models.networks import networks_named
from gccs_bench.models.sources import load_source
from gccs_plugin._support.pipelines import own_preprocessing

X = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
SHARED = [name for name in models.list_models(models) if timm.is_model(name)]

pytestmark = pytest.mark.usefixtures("in_tmp")


def opened(content, name, key=None, side=32):
    torch.save(content, "weights.pth")
    return load_source("weights.pth", ModelOptions(name, weights_key=key), (3, side, side), 3)


@torch.no_grad()
def assert_same(source, model, x=X):
    torch.testing.assert_close(source.network.eval()(x), model.eval()(x))


def resnet():
    return timm.create_model("test_resnet", num_classes=3)


def test_a_profilers_counters_are_listed(gccs_audit):
    model = resnet().eval()
    for module in model.modules():
        for name in ("total_ops", "total_params"):
            module.register_buffer(name, torch.rand(1, dtype=torch.float64))
    source = opened(model.state_dict(), "test_resnet")
    assert_same(source, model)
    np.savez("data.npz", x_test=X, y_test=model(X).argmax(dim=1))
    done = gccs_audit("weights.pth", "--model=test_resnet", "--dataset=data.npz", "--eps=0")
    assert done.report["clean"] == 1 and re.search("Passed over.*total_ops", done.text)


@pytest.mark.parametrize("prefix", ["", "model."])
@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("global_step", torch.tensor(90)),
        ("conv1.forward_calls", torch.tensor([12.0])),
        ("fc.input_shape", torch.zeros(3).int()),
        ("best_accuracy", torch.tensor(0.9)),
        ("class_weights", torch.rand(3)),
        ("criterion.centers", torch.rand(3, 96)),
    ],
)
def test_other_keys_that_are_passed_over(prefix, key, value):
    model = resnet()
    source = opened(model.state_dict(prefix=prefix) | {key: value}, "test_resnet")
    assert_same(source, model)
    assert key in source.notes[0]


def test_a_table_that_the_network_computes_must_agree():
    model = timm.create_model("swin_tiny_patch4_window7_224", num_classes=3, img_size=32)
    tables = {key: one for key, one in model.named_buffers() if "relative_position_index" in key}
    assert_same(opened(model.state_dict() | tables, "swin_tiny_patch4_window7_224"), model)
    changed = {key: one + 1 for key, one in tables.items()}
    with pytest.raises(ValueError, match=r"Extra: .*relative_position_index"):
        opened(model.state_dict() | changed, "swin_tiny_patch4_window7_224")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("act1.weight", torch.tensor([0.25])),
        ("global_pool.p", torch.tensor([3.0])),
        ("layer1.0.gamma", torch.zeros(1)),
        ("fc.step", torch.tensor(0.02)),
        ("fc.num_bits", torch.tensor(4)),
        ("fc.mask", torch.ones(3, 96).bool()),
        ("head.weight", torch.rand(2, 3)),
        ("metric_fc.weight", torch.rand(2, 3)),
    ],
)
def test_keys_that_may_be_another_networks(key, value):
    with pytest.raises(ValueError, match=f"Extra: {key}.*module:factory"):
        opened(resnet().state_dict() | {key: value}, "test_resnet")


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (lambda net: prune.l1_unstructured(net.fc, "weight", 0.5), "prune.remove"),
        (lambda net: parametrizations.weight_norm(net.fc), "reparametrisation"),
        (lambda net: peft.get_peft_model(net, peft.LoraConfig(target_modules=["fc"])), "merge"),
        (lambda net: net.reset_classifier(0), "Missing: fc.weight, fc.bias. Save the whole"),
    ],
)
def test_a_changed_network_is_told_what_to_do(change, advice):
    change(model := resnet())
    with pytest.raises(ValueError, match=advice) as error:
        opened(model.state_dict(), "test_resnet")
    assert "--model" not in str(error.value)


def test_a_deeper_networks_weights():
    with pytest.raises(ValueError, match=r"Extra: layer1\.2.*larger"):
        opened(models.resnet34(num_classes=3).state_dict(), "resnet18")


@pytest.mark.parametrize("other", [resnet, lambda: nn.Linear(3, 2)])
def test_other_layers_beside_the_weights_need_a_choice(other):
    model = resnet()
    content = {"first": model.state_dict(), "second": other().state_dict()}
    with pytest.raises(ValueError, match="--weights-key"):
        opened(content, "test_resnet")
    assert_same(opened(content, "test_resnet", "first"), model)


@pytest.fixture
def tied(in_tmp, monkeypatch):
    (in_tmp / "tied_layers.py").write_text(
        "from torch import nn\n"
        "def build():\n"
        "    first, second = nn.Linear(32, 32), nn.Linear(32, 32)\n"
        "    second.weight = first.weight\n"
        "    return nn.Sequential(first, second, first, nn.Flatten(), nn.Linear(3072, 3))\n"
    )
    monkeypatch.syspath_prepend(in_tmp)
    return __import__("tied_layers").build()


def test_safetensors_stores_a_shared_tensor_once(tied):
    safetensors.torch.save_model(tied, "w.safetensors")
    assert_same(
        load_source("w.safetensors", ModelOptions("tied_layers:build"), X.shape[1:], 3), tied
    )


def test_weights_that_were_not_tied(tied):
    with pytest.raises(ValueError, match=r"Tied.*0\.weight and 1\.weight"):
        opened(tied.state_dict() | {"1.weight": torch.rand(32, 32)}, "tied_layers:build")


@pytest.mark.parametrize("name", ["densenet121", "torchvision/densenet121"])
def test_the_keys_of_torchvisions_published_densenets(name):
    model = models.densenet121(num_classes=3)
    published = {
        re.sub(r"(denselayer\d+\.(?:norm|conv))([12])", r"\1.\2", key): value
        for key, value in model.state_dict().items()
        if "num_batches" not in key
    }
    assert_same(opened(published, name), model)


def test_the_keys_of_torchvisions_published_vits():
    model = models.vit_b_32(num_classes=3, image_size=32)
    nn.init.normal_(model.heads.head.weight)
    published = {
        key.replace("mlp.0", "mlp.linear_1").replace("mlp.3", "mlp.linear_2"): value.half()
        for key, value in model.state_dict().items()
    }
    model.load_state_dict(published)
    assert_same(opened(published, "vit_b_32"), model)


def test_inception_must_be_named_with_its_library():
    model = timm.create_model("inception_v3", num_classes=3)
    with pytest.raises(ValueError, match="timm/inception_v3 or --model torchvision/inception_v3"):
        opened(model.state_dict(), "inception_v3")
    source = opened(model.state_dict(), "timm/inception_v3")
    assert_same(source, model, torch.rand(1, 3, 75, 75))


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(SHARED) - {"inception_v3"}))
def test_a_shared_name_has_other_keys_or_is_one_function(name):
    assert networks_named(name) == [name, f"torchvision/{name}"]
    with torch.device("meta"):
        if (
            timm.create_model(name).state_dict().keys()
            != models.get_model(name).state_dict().keys()
        ):
            return
    ours, theirs = timm.create_model(name), models.get_model(name)
    torch.optim.swa_utils.update_bn([X], theirs)
    ours.load_state_dict(theirs.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(ours.eval()(X), theirs.eval()(X))


@pytest.mark.parametrize("head", [nn.Identity, lambda: nn.Linear(1280, 10_000)])
@pytest.mark.parametrize(
    "name", ["efficientnet_b0", "efficientnet_b1", "efficientnet_b2", "efficientnet_v2_s"]
)
def test_a_fine_tuned_network_gets_its_own_variants_size(name, head):
    model = models.get_model(name)
    model.classifier = head()
    nn.init.uniform_(model.features[0][1].weight)
    side = models.get_model_weights(name).DEFAULT.transforms().crop_size[0]
    assert own_preprocessing(model).resizing.size == (side, side)


def test_a_vit_gets_the_size_that_it_was_built_for():
    model = models.VisionTransformer(384, 16, 1, 12, 768, 3072)
    nn.init.uniform_(model.encoder.ln.weight)
    assert own_preprocessing(model).resizing.size == (384, 384)
