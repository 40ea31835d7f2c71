import copy

import pytest
import timm
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gccs_bench.hardening.model import find_head
from gccs_bench.hardening.recipe import FeatureDistillation, overreaching_examples
from gccs_plugin.adversarial.norms import NORMS, Ball
from support import Then


def network():
    torch.manual_seed(0)
    body = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3)
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(64, 3))


def test_distillation_measures_from_the_original_models_clean_features():
    model, x, attacked = network(), torch.rand(5, 3, 8, 8), torch.rand(5, 3, 8, 8)
    given, distillation = copy.deepcopy(model).eval()[:-1](x), FeatureDistillation(model, "5")
    nn.init.normal_(model[0].weight)
    with distillation.listening():
        model(attacked)
        distance = distillation.distance(x)
    expected = (model[:-1](attacked) - given).square().sum() / given.square().sum()
    torch.testing.assert_close(distance, expected)
    assert model.training and distance.requires_grad


def test_a_reentrant_checkpoint_hides_no_layer():
    model = network()
    hidden = Then(model[3:], before=lambda x: checkpoint(model[:3], x, use_reentrant=True))
    assert find_head(hidden, torch.rand(5, 3, 8, 8)) == "model.5"


class Tangled(nn.Module):
    """Its layers are declared in another order than they run in."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 3)
        self.later, self.stem = nn.Conv2d(4, 4, 1), nn.Conv2d(3, 4, 3)
        self.unused, self.aside = nn.Linear(4, 3), nn.Linear(4, 3)

    def forward(self, x):
        x = self.later(self.stem(x).relu()).amax(dim=(2, 3))
        z = self.head(x)
        self.logged = self.aside(x).mean().detach()
        return z


def test_the_head_is_found_by_following_the_data():
    assert find_head(Tangled(), 10 * torch.rand(5, 3, 8, 8)) == "head"


@pytest.mark.parametrize(("eps", "reach"), [(1 / 255, 2.25 / 255), (8 / 255, 10.5 / 255)])
def test_only_images_that_are_still_right_leave_the_ball(eps, reach):
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
    model[1].bias.data = torch.tensor([9.0, 0])
    x, y = torch.full((2, 3, 8, 8), 0.5), torch.tensor([0, 1])
    moved = (overreaching_examples(model, Ball(x, eps, NORMS["linf"]()), y, 2) - x).abs()
    assert moved.amax(dim=(1, 2, 3)).tolist() == pytest.approx([reach, eps], abs=1e-6)


@pytest.mark.parametrize("name", ["test_resnet", "test_byobnet", "test_vit"])
def test_the_head_is_timms_classifier(name):
    model = timm.create_model(name, num_classes=10)
    head = find_head(model, torch.rand(2, 3, *[160 if "vit" in name else 32] * 2))
    assert model.get_submodule(head) is model.get_classifier()
