"""Models that return one number for each image, abstain, or mask a class.

The oracle is a linear model, whose robust accuracy has a closed form.
"""

import pytest
import scipy.special
import torch
from torch import nn

import gccs_bench
import linear
from linear import EPS, X, Y
from support import Then

ODD = Y % 2
PROBABILITIES = {
    "softmax": lambda z: z.softmax(1)[:, 1],
    "softmax as a column": lambda z: z.softmax(1)[:, 1:],
    "complement": lambda z: 1 - z.softmax(1)[:, 0],
    "through logarithms": lambda z: z.log_softmax(1).exp()[:, 1],
    "written out": lambda z: 1 / (1 + (-z.diff()).exp()),
    "tanh": lambda z: (z.diff().tanh() + 1) / 2,
    "clamped": lambda z: z.diff().sigmoid().clamp(1e-6, 1 - 1e-6),
    "mean of two": lambda z: (z.diff().sigmoid() + (z.diff() / 2).sigmoid()) / 2,
    "log-probability": lambda z: z.log_softmax(1)[:, 1],
}


def audit(model, x=X, y=Y, eps=EPS, **options):
    return gccs_bench.audit(model, x, y, eps=eps, effort="quick", normalize=False, **options)


@pytest.mark.parametrize("form", PROBABILITIES)
def test_one_probability_for_two_classes(form):
    report = audit(Then(linear.trained(2), PROBABILITIES[form]), y=ODD, eps=0.05)
    assert torch.equal(report.correct, linear.survivors(X, ODD, 2, eps=0))
    assert torch.equal(report.survived, linear.survivors(X, ODD, 2, eps=0.05))


def test_a_probability_that_is_computed_outside_torch():
    weight, bias = (part.data.diff(dim=0).numpy() for part in linear.trained(2).parameters())

    def probability(x):
        return torch.from_numpy(scipy.special.expit(x.flatten(1).numpy() @ weight.T + bias))

    report = audit(Then(nn.Identity(), lambda x: probability(x.detach())), y=ODD, eps=0)
    assert torch.equal(report.correct, linear.survivors(X, ODD, 2, eps=0))


@pytest.mark.parametrize(
    "weak", [lambda z: 0.01 * z.diff(), lambda z: (0.01 * z.diff()).tanh()], ids=["plain", "tanh"]
)
@pytest.mark.parametrize("label", [0, 1])
def test_a_logit_stays_one_where_its_values_could_be_probabilities(weak, label):
    rows = linear.survivors(X, ODD, 2, eps=0) & (label == ODD)
    report = audit(Then(linear.trained(2), weak), X[rows], ODD[rows], eps=0.05)
    assert report.clean == 1
    assert torch.equal(report.survived, linear.survivors(X, ODD, 2, eps=0.05)[rows])


@pytest.mark.parametrize("mask", [-torch.inf, -1e9, torch.finfo().min])
def test_a_masked_class_is_never_a_competitor(mask):
    allowed = torch.arange(10) < 7
    model = Then(linear.trained(), lambda z: z.masked_fill(~allowed, mask))
    exact = linear.survivors(rivals=allowed) & allowed[Y]
    report = audit(model)
    assert torch.equal(report.survived, exact) and report.warnings == []
    found = gccs_bench.distances(model, X, Y, effort="quick", normalize=False)
    assert torch.equal(found.distances > EPS, exact) and found.distances.isfinite().all()


def test_a_model_that_masks_every_class_makes_no_prediction():
    with pytest.raises(ValueError, match="NaN or infinite"):
        audit(Then(linear.trained(), lambda z: z - torch.inf))


def cautious(z):
    first, second = z.topk(2).values.T
    return torch.where(first - second > 0.5, z.argmax(dim=1), -1)


@pytest.mark.parametrize("classes", [None, range(10)])
def test_an_abstention_counts_as_an_error(classes):
    model = Then(linear.trained(), cautious)
    report = audit(model, eps=0.05, classes=classes)
    assert torch.equal(report.correct, model(X) == Y) and (model(X) == -1).any()
    assert torch.equal(report.survived, model(report.adversarial) == Y)
    # The linear model's least margin within the budget must stay above the threshold.
    weight, bias = (part.data for part in linear.trained().parameters())
    gaps = weight[Y][:, None] - weight
    worst = (X.flatten(1)[:, None] - 0.05 * gaps.sign()).clamp(0, 1)
    margins = (worst * gaps).sum(dim=2) + bias[Y][:, None] - bias
    assert torch.equal(report.survived, margins.sort().values[:, 1].gt(0.5) & report.correct)
    assert report.to_dict()["predictions"][0] == model(X).tolist()
    assert "counts as an error" in str(report)


def test_abstaining_less_at_a_higher_contrast_does_not_stop_the_audit():
    model = Then(linear.trained(), lambda z: cautious(z / 1.3))
    assert 0.1 < (model(X) == -1).float().mean() < 0.5
    report = gccs_bench.audit(model, X, Y, eps=0.01, effort="quick")
    assert torch.equal(report.correct, model(X) == Y)


def test_a_model_may_first_abstain_under_attack():
    model = Then(linear.trained(), cautious)
    rows = model(X) == Y
    report = audit(model, X[rows], Y[rows], surrogate=linear.trained())
    assert report.clean == 1 and (model(report.adversarial) == -1).any()


def test_a_convolutional_model_that_returns_labels_has_the_distances_of_its_logits():
    layer = linear.trained()[1]
    convolution = nn.Conv2d(1, 10, 8)
    convolution.weight.data, convolution.bias.data = layer.weight.view(10, 1, 8, 8), layer.bias.data
    model = nn.Sequential(convolution, nn.Flatten())
    of_logits, of_labels = (
        gccs_bench.distances(given, X[:4], Y[:4], effort="quick", normalize=False).distances
        for given in (model, Then(model, lambda z: z.argmax(dim=1)))
    )
    assert torch.allclose(of_labels, of_logits, rtol=0.02)


def test_a_model_that_returns_labels_draws_no_warning_about_its_softmax():
    report = audit(Then(linear.trained(), lambda z: z.argmax(dim=1)))
    assert [warning.kind for warning in report.warnings] == ["no gradient"]
