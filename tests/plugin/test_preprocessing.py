"""The first layer of a wrapped network gets what the network's own pipeline would give it."""

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn
from torchvision import transforms
from torchvision.transforms.functional import adjust_gamma, autocontrast, hflip, to_tensor

from gccs_plugin import load, save, wrap
from gccs_plugin._support.pipelines import measured, own_preprocessing
from support import Then

IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8))
X = to_tensor(IMAGE)[None]
IMAGENET = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def stem_input(model):
    seen = []
    stem = next(part for part in model.modules() if isinstance(part, nn.Conv2d))
    with stem.register_forward_pre_hook(lambda _, given: seen.append(given[0])), torch.no_grad():
        model.eval()(X)
    return seen[0]


def resnet():
    return torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4, 3)


def trained_resnet():
    model = resnet()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    model(torch.rand(4, 3, 32, 32)).square().sum().backward()
    optimizer.step()
    return model


@pytest.fixture
def mobile_vit(tmp_path):
    """Its processor reverses the channels."""
    config = transformers.MobileViTConfig(image_size=32, hidden_sizes=[8, 8, 8])
    processor = transformers.MobileViTImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    for part in (transformers.MobileViTForImageClassification(config), processor):
        part.save_pretrained(tmp_path)
    network = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    return network, processor(IMAGE, return_tensors="pt")["pixel_values"]


def test_the_order_of_the_channels_travels_with_the_model(mobile_vit, tmp_path):
    network, expected = mobile_vit
    model = wrap(network, 2)
    save(model, tmp_path / "model")
    restored = wrap(network, 2, normalize=False)
    restored.load_state_dict(model.state_dict())
    for one in (model, load(tmp_path / "model", backbone=network), restored):
        torch.testing.assert_close(stem_input(one), expected)
    assert not torch.allclose(expected, X)


class Adapter(nn.Module):
    """It passes calls and attributes on, as LoRA libraries do."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "inner" or name.startswith("__"):
                raise
            return getattr(self.inner, name)

    def forward(self, *arguments, **options):
        return self.inner.forward(*arguments, **options)


def test_a_hugging_face_network_inside_an_adapter(mobile_vit):
    network, expected = mobile_vit
    torch.testing.assert_close(stem_input(wrap(Adapter(network), 2)), expected)


@pytest.mark.parametrize("around", [Adapter, nn.Sequential, Then])
def test_a_timm_network_inside_something_else(around):
    network = timm.create_model("test_resnet")
    normalize = transforms.Normalize(*map(network.pretrained_cfg.get, ("mean", "std")))
    torch.testing.assert_close(stem_input(wrap(around(network), 2)), normalize(X))


@pytest.mark.parametrize("before", [IMAGENET, lambda x: 2 * x - 1])
def test_no_step_is_applied_twice(before):
    model = Then(timm.create_model("test_resnet"), before=before)
    assert torch.equal(stem_input(wrap(model, 2)), before(X))


def test_only_a_trained_torchvision_network_gets_the_published_normalisation():
    assert torch.equal(stem_input(wrap(resnet(), 2)), X)
    torch.testing.assert_close(stem_input(wrap(trained_resnet(), 2)), IMAGENET(X))


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_timms_resizing(crop_mode):
    overlay = {"crop_mode": crop_mode, "mean": (0.4, 0.5, 0.6), "std": (0.5,) * 3}
    network = timm.create_model("test_resnet", pretrained_cfg_overlay=overlay)
    steps, wide = own_preprocessing(network), IMAGE.resize((200, 50))
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(network))(wide)
    torch.testing.assert_close(steps.layer()(steps.resizing.function(wide)[None])[0], expected)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda x: adjust_gamma(x, 2), "tones"),
        (autocontrast, "contrast"),
        (hflip, "turns the image"),
        (lambda x: x.mean(dim=0).expand_as(x), "mixes"),
        (lambda x: (x - x.mean()) / (x.std() + 0.01), "its own values"),
        (lambda x: x.flatten(1), "shape"),
    ],
)
def test_a_step_that_cannot_be_matched_is_named(step, message):
    with pytest.raises(ValueError, match=message):
        measured(lambda image: step(to_tensor(image)), "the pipeline")
