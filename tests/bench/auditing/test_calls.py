"""How the audit calls a model: errors, batches, layouts and precisions."""

import pytest
import torch
from torch import nn

import linear
from gccs_bench import audit, distances
from gccs_bench.auditing.attacks import model as shortcuts
from gccs_bench.auditing.attacks import model as under_audit
from gccs_bench.devices import deterministic
from linear import EPS, X, Y
from support import Then, kinds


def with_backward(backward):
    class Step(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            return backward(gradient)

    return Then(linear.trained(), before=Step.apply)


def test_a_fault_in_a_backward_pass_reaches_the_user():
    with pytest.raises(RuntimeError, match="invalid for input of size"):
        audit(with_backward(lambda gradient: gradient.view(7, 11)), X, Y, eps=EPS)
    overwriting = Then(linear.trained(), after=lambda z: z.exp().add_(1))
    with pytest.raises(RuntimeError, match="inplace operation"):
        audit(overwriting, X, Y, eps=EPS)


def test_a_kernel_that_is_not_deterministic_is_named():
    def scattering(gradient):
        torch.zeros(1).put_(torch.tensor([0]), torch.ones(1))
        return gradient

    with pytest.raises(ValueError, match="no deterministic kernel"), deterministic():
        audit(with_backward(scattering), X, Y, eps=EPS)


def test_a_backward_pass_that_was_never_written_is_a_lack_of_gradients():
    def missing(gradient):
        raise NotImplementedError

    report = audit(with_backward(missing), X[:4], Y[:4], eps=0.5, effort="quick")
    assert "no gradient" in kinds(report.warnings)


def as_bytes(x):
    return (x * 255).round() / 255


STEPS = {
    "where": lambda x: torch.where(x >= 0.5, 1.0, 0.0),
    "where as a method": lambda x: torch.ones_like(x).where(x >= 0.5, 0.0),
    "no derivative": lambda x: torch.heaviside(as_bytes(x) - 0.499, torch.ones(())),
    "a mask that must stay one": lambda x: (x >= 0.5).float().masked_fill(x < -1, 3.0),
    "a mask as a fill": lambda x: (x >= 0.5).float() + (x < -1).sum().float(),
}


@pytest.mark.parametrize("name", STEPS)
def test_each_spelling_of_a_threshold_is_bypassed(name):
    """The oracle flips every pixel that can cross the threshold, wherever that helps."""
    layer, x = nn.Linear(64, 2), torch.rand(30, 1, 8, 8)
    x = x.where((x - 0.5).abs().sub(0.1).abs() > 0.01, 0)
    model = Then(layer, before=lambda x: STEPS[name](x).flatten(1) - 0.5)
    y = model(x).argmax(dim=1)
    towards_wrong = ((1 - 2 * y)[:, None] * layer.weight.diff(dim=0)).sign().view_as(x)
    expected = model((x + 0.1 * towards_wrong).clamp(0, 1)).argmax(dim=1) == y
    report = audit(model, x, y, eps=0.1, effort="quick")
    assert report.by_attack["bypass"] == report.robust == expected.double().mean() < 0.9


class Convolutional(nn.Module):
    """Linear, and wide enough for the faster ways of calling it."""

    def __init__(self, flatten):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 32, 3, padding=1), nn.Conv2d(32, 2, 3, stride=4)
        self.head, self.flatten, self.calls = nn.Linear(72, 4), flatten, []

    def forward(self, x):
        self.calls.append((x.stride(1) == 1, torch.is_autocast_enabled("cpu")))
        return self.head(self.flatten(self.second(self.first(x - 0.5))))


@pytest.mark.parametrize("views", [False, True])
def test_faster_calls_leave_the_optimum_as_it_is(monkeypatch, views):
    monkeypatch.setattr(shortcuts, "has_native_bf16", lambda device: True)
    model = Convolutional(lambda h: h.view(len(h), -1) if views else h.flatten(1)).eval()
    x, eps = 0.1 + 0.8 * torch.rand(30, 3, 24, 24), 0.012
    z, weights = model(x), torch.func.jacrev(model)(x[:1]).flatten(2)[0]
    y = z.argmax(dim=1)
    gains = eps * (weights[None] - weights[y][:, None]).abs().sum(dim=2)
    expected = (z + gains).argmax(dim=1) == y
    model.calls.clear()
    assert torch.equal(audit(model, x, y, eps=eps).survived, expected)
    assert 3 < expected.sum() < 27
    assert model.calls.count((not views, True)) > 20  # Channels last where it can, in bf16.


def test_a_thousand_images_take_few_calls_on_an_accelerator(monkeypatch, trained, digits):
    monkeypatch.setattr(under_audit, "usual_batch", lambda device: 2048)
    monkeypatch.setattr(under_audit, "free_batch", lambda device, size: 128)
    calls, (x, y) = [], digits.train.sample(1000).tensors()
    report = audit(Then(trained("pgd-at"), lambda z: calls.append(len(z)) or z), x, y, eps=0.08)
    assert 0.2 < report.robust < report.clean - 0.02
    assert len(calls) <= 300 and torch.tensor(calls).median() >= 100


def test_nearest_examples_fool_the_model_in_tf32():
    def rounded(values):
        mantissa, exponent = values.frexp()
        return torch.ldexp((mantissa * 2**11).round() / 2**11, exponent)

    layers = nn.Conv2d(3, 6, 3), nn.GELU(), nn.Conv2d(6, 6, 3, 2), nn.ReLU(), nn.Flatten()
    model, x = nn.Sequential(*layers, nn.Linear(96, 5)).eval(), torch.rand(30, 3, 12, 12)
    y = model(x).argmax(dim=1)
    examples = distances(model, x, y, effort="quick").adversarial
    for layer in (model[0], model[2]):
        layer.weight.data = rounded(layer.weight.data)
        layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))
    assert (model(examples).argmax(dim=1) != y).sum() >= 29
