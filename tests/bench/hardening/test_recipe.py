import copy

import pytest
import timm
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gccs_bench.hardening._layers import Layers
from gccs_bench.hardening._loss import Anchor, overreaching_examples
from gccs_bench.hardening._selection import Candidate, Selection
from gccs_plugin.threat_models.norms import NORMS, Ball
from support import Then


def network():
    torch.manual_seed(0)
    body = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3)
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(64, 3))


def test_the_anchor_measures_from_the_given_models_clean_features():
    model, x, attacked = network(), torch.rand(5, 3, 8, 8), torch.rand(5, 3, 8, 8)
    given, anchor = copy.deepcopy(model).eval()[:-1](x), Anchor(model, "5")
    nn.init.normal_(model[0].weight)
    with anchor.listening():
        model(attacked)
        distance = anchor.distance(x)
    expected = (model[:-1](attacked) - given).square().sum() / given.square().sum()
    torch.testing.assert_close(distance, expected)
    assert model.training and distance.requires_grad


def test_a_reentrant_checkpoint_hides_no_layer():
    model = network()
    hidden = Then(model[3:], before=lambda x: checkpoint(model[:3], x, use_reentrant=True))
    assert Layers.of(hidden, torch.rand(5, 3, 8, 8)).head == "model.5"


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


def test_layers_are_found_by_following_the_data():
    found = Layers.of(Tangled(), 10 * torch.rand(5, 3, 8, 8))
    assert found == Layers("head", ["stem.weight"])


@pytest.mark.parametrize(("eps", "reach"), [(1 / 255, 2.25 / 255), (8 / 255, 10.5 / 255)])
def test_only_images_that_still_stand_leave_the_ball(eps, reach):
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
    model[1].bias.data = torch.tensor([9.0, 0])
    x, y = torch.full((2, 3, 8, 8), 0.5), torch.tensor([0, 1])
    moved = (overreaching_examples(model, Ball(x, eps, NORMS["linf"]()), y, 2) - x).abs()
    assert moved.amax(dim=(1, 2, 3)).tolist() == pytest.approx([reach, eps], abs=1e-6)


def chosen_from(scores, robust=0.1):
    selection = Selection.within(0.03, Candidate("as given", 0, 0.9, robust, 0.8), 100)
    for share, one in scores.items():
        selection = selection.updated(Candidate("strong", share, *one))
    return selection


def test_the_most_robust_blend_within_both_limits_is_chosen():
    scores = {1: (0.8, 0.7, 0.8), 0.8: (0.87, 0.6, 0.77), 0.6: (0.9, 0.3, 0.8)}
    selection = chosen_from(scores)
    assert selection.chosen.share == 0.8 and selection.is_satisfying
    unbalanced = chosen_from(scores | {0.8: (0.9, 0.6, 0.76)})
    assert unbalanced.chosen.share == 0.6 and not unbalanced.is_satisfying
    assert chosen_from(scores, robust=0.65).chosen is None


def test_a_tie_goes_to_the_more_accurate_blend():
    assert chosen_from({0.8: (0.9, 0.6, 0.9), 0.6: (1, 0.6, 0.9)}).chosen.share == 0.6


def test_a_step_is_halved_only_where_the_limit_costs_robustness():
    scores = {1.0: (0.1, 0.7, 0.1), 0.9: (0.1, 0.65, 0.1), 0.8: (0.9, 0.6, 0.9)}
    assert chosen_from(scores).share_nearer_the_limit("strong") == 0.85
    assert chosen_from(scores).share_nearer_the_limit("gentle") is None
    assert chosen_from(scores | {0.85: (0.9, 0.62, 0.9)}).share_nearer_the_limit("strong") == 0.875
    assert chosen_from(scores | {0.85: (0.1, 0.62, 0.1)}).share_nearer_the_limit("strong") == 0.825
    assert chosen_from(scores | {0.9: (0.1, 0.5, 0.1)}).share_nearer_the_limit("strong") is None


@pytest.mark.parametrize("name", ["test_resnet", "test_byobnet", "test_vit"])
def test_the_head_is_timms_classifier(name):
    model = timm.create_model(name, num_classes=10)
    found = Layers.of(model, torch.rand(2, 3, *[160 if "vit" in name else 32] * 2))
    assert model.get_submodule(found.head) is model.get_classifier()
