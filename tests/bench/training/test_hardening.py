import copy

import pytest
import torch
from torch import nn

from gccs_bench.hardening._loss import Anchor, overreaching_examples
from gccs_bench.hardening._recipes import _before_batch_norm
from gccs_bench.hardening._selection import Candidate, Selection
from gccs_plugin.threat_models.norms import NORMS, Ball


def network():
    torch.manual_seed(0)
    body = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3)
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(64, 3))


def test_the_anchor_measures_from_the_given_models_clean_features():
    model, x, attacked = network(), torch.rand(5, 3, 8, 8), torch.rand(5, 3, 8, 8)
    given, anchor = copy.deepcopy(model).eval()[:-1](x), Anchor(model)
    nn.init.normal_(model[0].weight)
    with anchor.listening():
        model(attacked)
        distance = anchor.distance(x)
    expected = (model[:-1](attacked) - given).square().sum() / given.square().sum()
    torch.testing.assert_close(distance, expected)
    assert model.training and distance.requires_grad


def test_shrinking_the_weights_that_fade_changes_no_output():
    model, x = network(), 10 * torch.rand(5, 3, 8, 8)
    before, fading = model(x), _before_batch_norm(model)
    for weight in fading:
        weight.data.mul_(0.2)
    assert len(fading) == 1
    torch.testing.assert_close(model(x), before, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("eps", "reach"), [(1 / 255, 2.25 / 255), (8 / 255, 10.5 / 255)])
def test_only_images_that_still_stand_leave_the_ball(eps, reach):
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
    model[1].bias.data = torch.tensor([9.0, 0])
    x, y = torch.full((2, 3, 8, 8), 0.5), torch.tensor([0, 1])
    moved = (overreaching_examples(model, Ball(x, eps, NORMS["linf"]()), y, 2) - x).abs()
    assert moved.amax(dim=(1, 2, 3)).tolist() == pytest.approx([reach, eps], abs=1e-6)


def test_the_most_robust_blend_within_the_limit_is_chosen():
    scores = {1: (0.8, 0.7), 0.8: (0.87, 0.6), 0.6: (0.9, 0.3)}
    found = [Candidate("strong", share, *one) for share, one in scores.items()]
    selection = Selection(100, 0.87, Candidate("as given", 0, 0.9, 0.1)).updated(found)
    assert selection.chosen.share == 0.8 and selection.is_satisfying
    vetoed = selection.updated(vetoed=[selection.chosen])
    assert vetoed.chosen.share == 0.6 and not vetoed.is_satisfying
    assert Selection(100, 0.87, Candidate("as given", 0, 0.9, 0.65)).updated(found).chosen is None


def test_a_tie_goes_to_the_blend_that_remembers_least():
    found = [Candidate("strong", 0.8, 0.9, 0.6), Candidate("strong", 0.6, 1, 0.6)]
    assert Selection(50, 0.8, Candidate("as given", 0, 1, 0)).updated(found).chosen.share == 0.8
