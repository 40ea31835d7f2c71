"""`robust_loss` under the precisions and modes of other people's loops."""

import pytest
import torch
from torch import nn

import gccs_plugin
import linear
from gccs_plugin import robust_loss
from linear import X, Y
from support import Then, tiny_network

METHODS = [{"method": "pgd-at"}, {"method": "trades"}, {"method": "trades", "awp": 0.005}]


@pytest.mark.parametrize("method", ["pgd-at", "trades"])
def test_the_adversary_is_as_strong_in_fp16(method):
    """The model is sure of most images, so their gradients are far below fp16's least number."""
    network, seen, moved = linear.trained(), [], []
    model = Then(network, lambda z: 4 * z, before=lambda x: seen.append(x.detach()) or x)
    for half in (False, True):
        with torch.autocast("cpu", torch.float16, enabled=half):
            robust_loss(model, nn.CrossEntropyLoss(), X, Y, eps=0.05, method=method)
        moved.append(float((seen[-1] - X).abs().mean()))
    assert moved[1] > 0.95 * moved[0] > 0.02


@pytest.mark.parametrize("options", [*METHODS, {"method": "walls"}, {"awp": 0.005}])
def test_inference_mode_gives_the_loss_of_no_grad(options):
    model, losses = gccs_plugin.wrap(tiny_network(), 10).eval(), []
    criterion = nn.CrossEntropyLoss() if options in METHODS else model.criterion()
    for mode in (torch.no_grad, torch.inference_mode):
        torch.manual_seed(0)
        with mode():
            losses.append(robust_loss(model, criterion, X.clone(), Y.clone(), eps=0.1, **options))
    assert losses[0] == losses[1] and not losses[1].requires_grad
