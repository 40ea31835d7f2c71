"""A wrapped model in scripts that were written for the plain network."""

import copy
import pickle

import pytest
import timm
import torch
import torchvision
from PIL import Image
from timm.data import create_transform, resolve_model_data_config
from timm.optim import create_optimizer_v2
from torch import nn

from gccs_plugin import GCCSLoss, wrap
from support import accuracy, tiny_network

NAMES = ["test_vit", "test_resnet", "test_convnext", "test_efficientnet"]


def pair(name, **options):
    network = timm.create_model(name, num_classes=10, **options).eval()
    return network, wrap(network, 10)


def through_own_transform(model):
    transform = create_transform(**resolve_model_data_config(model))
    return transform(Image.radial_gradient("L").convert("RGB"))[None]


@pytest.mark.parametrize("name", NAMES)
def test_each_models_own_transform_gives_the_same_outputs_and_features(name):
    network, model = pair(name)
    normalised, pixels = map(through_own_transform, (network, model))
    assert pixels.min() >= 0 and pixels.max() <= 1
    torch.testing.assert_close(model(pixels), network(normalised))
    features = model.forward_features(pixels)
    torch.testing.assert_close(features, network.forward_features(normalised))
    torch.testing.assert_close(model.forward_head(features), network(normalised))
    torch.testing.assert_close(
        model.forward_intermediates(x=pixels), network.forward_intermediates(normalised)
    )


def test_the_data_config_has_the_networks_channels():
    assert resolve_model_data_config(pair("test_resnet", in_chans=1)[1])["mean"] == (0.0,)


def optimiser_settings(model, **options):
    groups = create_optimizer_v2(model, "adamw", weight_decay=0.05, **options).param_groups
    found = {
        id(weight): (group["weight_decay"], group.get("lr_scale"))
        for group in groups
        for weight in group["params"]
    }
    return [found[id(weight)] for weight in model.parameters()]


@pytest.mark.parametrize("options", [{}, {"layer_decay": 0.7}])
@pytest.mark.parametrize("name", NAMES)
def test_timms_optimiser_groups_the_weights_alike(name, options):
    network, model = pair(name)
    assert optimiser_settings(model, **options) == optimiser_settings(network, **options)


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
def test_a_scripted_model_keeps_its_outputs_and_its_optimiser_groups(name):
    network, model = pair(name)
    scripted, x = torch.jit.script(model), through_own_transform(model)
    torch.testing.assert_close(scripted(x), model(x))
    options = {"layer_decay": 0.7}
    assert optimiser_settings(scripted, **options) == optimiser_settings(network, **options)


def test_attributes_are_read_and_set_on_the_backbone():
    _, model = pair("test_resnet")
    model.set_grad_checkpointing(enable=True)
    assert model.backbone.grad_checkpointing
    model.fc = new = nn.Linear(model.num_features, 10)
    assert model.get_classifier() is model.backbone.fc is new
    assert not hasattr(model, "blocks")


def test_a_wrapped_model_copies_and_pickles():
    _, model = pair("test_vit")
    x = through_own_transform(model)
    for again in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(again(x), model(x))


class WithOwnBackbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = tiny_network(), nn.Linear(10, 10)

    def forward(self, x):
        return self.head(self.backbone(x))


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: timm.create_model("test_vit", num_classes=10), (3, 160, 160)),
        (lambda: torchvision.models.mnasnet0_5(num_classes=10), (3, 32, 32)),
        (lambda: torchvision.models.googlenet(num_classes=10, init_weights=False), (3, 32, 32)),
        (WithOwnBackbone, (1, 8, 8)),
    ],
)
def test_a_plain_state_dict_loads(build, shape):
    network, x = build().eval(), torch.rand(2, *shape)
    model = wrap(build(), 10, normalize=(0.25, 0.5), input_shape=shape).eval()
    state = network.state_dict()
    model.load_state_dict(state)
    torch.testing.assert_close(model(x), network((x - 0.25) / 0.5))
    assert list(state) == list(network.state_dict())
    model.load_state_dict(model.state_dict())
    torch.testing.assert_close(model(x), network((x - 0.25) / 0.5))


def test_a_plain_state_dict_loads_inside_another_module():
    plain, wrapped = nn.Sequential(tiny_network()), nn.Sequential(wrap(tiny_network(), 10))
    wrapped.load_state_dict(plain.state_dict())
    torch.testing.assert_close(wrapped[0].backbone.state_dict(), plain[0].state_dict())


def test_the_backbones_weights_open_in_timm_alone():
    model = wrap(timm.create_model("test_vit"), 3).eval()
    network = timm.create_model("test_vit", num_classes=3).eval()
    network.load_state_dict(model.backbone.state_dict())
    torch.testing.assert_close(*(one(through_own_transform(one)) for one in (network, model)))


@pytest.mark.parametrize(("optimizer", "rate"), [(torch.optim.SGD, 0.1), (torch.optim.Adam, 0.003)])
def test_the_loss_alone_trains_an_unwrapped_network(digits, images, optimizer, rate):
    network, (x, y) = tiny_network(), digits.train.tensors()
    optimizer = optimizer(network.parameters(), rate)
    for batch in torch.randint(len(y), (200, 64)):
        optimizer.zero_grad()
        GCCSLoss()(network(x[batch]), y[batch]).backward()
        optimizer.step()
    assert accuracy(network.eval(), *images) > 0.93
