import numpy as np
import pytest
import timm
import torch
from sklearn.linear_model import RidgeCV
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import models

import gccs_plugin
from gccs_plugin import solved_head
from support import Then, accuracy, everything_about, tiny_network


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("count", [40, 400])
def test_it_is_scikit_learns_ridge_regression(digits, bias, count):
    x, y = digits.train.sample(count).tensors()
    model = gccs_plugin.wrap(nn.Sequential(nn.Flatten(), nn.Linear(64, 10, bias)), 10)
    model.solve_head(DataLoader(TensorDataset(x, y), 17))
    features = x.flatten(1).double().numpy()
    scale = np.square(features - bias * features.mean(axis=0)).sum() / 64
    ridge = RidgeCV(np.logspace(-4, 3, 15) * scale, fit_intercept=bias)
    expected = ridge.fit(features, 7 * np.eye(10)[y]).predict(features)
    np.testing.assert_allclose(model(x).detach(), expected, atol=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        models.squeezenet1_1,  # A convolution, and then pooling.
        lambda: timm.create_model("deit_tiny_distilled_patch16_224", img_size=32, depth=1),
        lambda: timm.create_model("test_resnet", num_classes=0),
    ],
)
def test_every_kind_of_head_lands_on_the_centres(build):
    y = torch.arange(30) % 3
    x = 0.05 * torch.rand(30, 3, 32, 32) + 0.9 * torch.eye(3)[y, :, None, None]
    model = gccs_plugin.wrap(build(), 3, target_mean=20).eval()
    model.solve_head((x, y))
    assert (model(x) - 20 * torch.eye(3)[y]).abs().max() < 1


def test_only_the_head_changes(digits):
    x, y = digits.train.sample(300).tensors()
    model = gccs_plugin.wrap(tiny_network(), 10)
    before = everything_about(model)
    with torch.inference_mode():
        model.solve_head((x, y))
    after = everything_about(model)
    old, new = before.pop("state"), after.pop("state")
    assert [name for name in old if old[name] != new[name]] == [
        "backbone.4.weight",
        "backbone.4.bias",
    ]
    assert before == after
    assert accuracy(model.eval(), *digits.test.tensors()) > 0.88


def test_what_cannot_be_solved_is_refused(images, monkeypatch):
    bent = gccs_plugin.wrap(Then(tiny_network(), lambda z: z.exp()), 10, head="model.4")
    with pytest.raises(ValueError, match="not linear"):
        bent.solve_head(images)
    model = gccs_plugin.wrap(tiny_network(), 10)
    with pytest.raises(ValueError, match="from 0 to 9"):
        model.solve_head((images[0], images[1] + 1))
    with pytest.raises(ValueError, match="at least two"):
        model.solve_head([])
    monkeypatch.setattr(solved_head, "MOST_VALUES", 256 * 50)
    with pytest.raises(ValueError, match="at most 50 images"):
        model.solve_head(images)
