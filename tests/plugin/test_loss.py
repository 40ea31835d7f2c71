import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.distributions import MultivariateNormal, kl_divergence
from torch.nn.functional import cross_entropy, one_hot

from gccs_plugin import GCCSLoss
from processes import python

FORMULA = {"reduction": "sum", "rescale": False}


def batch(classes=3, each=12, seed=0, spread=0.5):
    generator = torch.Generator().manual_seed(seed)
    y = torch.arange(classes).repeat(each)
    noise = torch.randn(len(y), classes, generator=generator, dtype=torch.float64)
    return 7 * one_hot(y, classes) + spread * noise, y


def class_terms(z, y, mean=7.0, std=0.1, weight=0.2, full=False, absolute=False):
    """Each class's loss, from torch.distributions and SciPy."""
    eye, terms = torch.eye(z.shape[1], dtype=torch.float64), []
    for label in y.unique():
        rows = z[y == label]
        covariance = torch.from_numpy(np.cov(rows.numpy().T, bias=True))
        found = MultivariateNormal(rows.mean(dim=0), covariance if full else covariance * eye)
        excess = stats.kurtosis(rows.numpy(), axis=0).mean()
        divergence = kl_divergence(found, MultivariateNormal(mean * eye[label], std**2 * eye))
        terms.append(divergence.item() + weight * (abs(excess) if absolute else excess))
    return np.array(terms)


@given(
    classes=st.integers(2, 6),
    seed=st.integers(0, 1000),
    mean=st.floats(1, 70),
    std=st.floats(0.05, 1),
    weight=st.floats(0, 2),
    full=st.booleans(),
    absolute=st.booleans(),
)
def test_formula_agrees_with_independent_computation(
    classes, seed, mean, std, weight, full, absolute
):
    z, y = batch(classes, 20, seed)
    loss = GCCSLoss(
        target_mean=mean,
        target_std=std,
        kurtosis_weight=weight,
        covariance="full" if full else "diagonal",
        kurtosis="absolute" if absolute else "signed",
        **FORMULA,
    )
    expected = class_terms(z, y, mean, std, weight, full, absolute).sum()
    assert loss(z, y).item() == pytest.approx(expected, rel=1e-9)


def test_more_classes_than_samples():
    z = torch.randn(12, 30, dtype=torch.float64)
    y = torch.tensor([29, 3] * 6)
    assert GCCSLoss(**FORMULA)(z, y).item() == pytest.approx(class_terms(z, y).sum(), rel=1e-9)


@pytest.mark.parametrize(
    "options",
    [{}, FORMULA, {"covariance": "full"}, {"kurtosis": "absolute", "cross_entropy": 1.0}],
)
@pytest.mark.parametrize("spread", [0.5, 6])
def test_gradcheck(options, spread):
    z, y = batch(each=6, spread=spread)
    assert torch.autograd.gradcheck(lambda z: GCCSLoss(**options)(z, y), z.requires_grad_())


def test_near_the_target_rescaling_is_only_a_factor():
    z, y = batch()
    assert GCCSLoss()(z, y).item() == pytest.approx(class_terms(z, y).mean() * 0.1**2 / 7)


def test_a_far_sample_pulls_no_harder_than_one():
    z = torch.tensor([[-500.0, 300.0]], requires_grad=True)
    GCCSLoss()(z, torch.tensor([0])).backward()
    assert z.grad.norm().item() == pytest.approx(1)


def test_a_lone_sample_keeps_only_its_distance():
    loss = GCCSLoss(**FORMULA)(torch.tensor([[6.0, 2.0]]), torch.tensor([0]))
    assert loss.item() == pytest.approx((1 + 4) / 0.1**2 / 2)


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("z", "y"),
    [
        (torch.arange(40.0).view(8, 5).sin(), [0, 0, 0, 0, 0, 1, 1, 4]),
        (torch.ones(1, 5), [2]),
        (torch.ones(6, 5), [1] * 6),
        (7 * torch.eye(5)[[3] * 6], [3] * 6),
        (1e4 * torch.arange(30.0).view(6, 5).cos(), [0] * 6),
    ],
    ids=["absent classes", "one sample", "identical", "on the centre", "huge"],
)
def test_degenerate_batches_stay_finite(z, y, dtype, covariance):
    z = z.to(dtype).clone().requires_grad_()
    loss = GCCSLoss(covariance=covariance)(z, torch.tensor(y))
    loss.backward()
    assert loss.dtype == torch.float32
    assert loss.isfinite() and z.grad.isfinite().all()


def imbalanced():
    z, y = batch(each=40)
    kept = torch.cat([(y == label).nonzero()[:count, 0] for label, count in enumerate((40, 12, 5))])
    return z[kept], y[kept]


def test_a_class_weight_is_that_of_each_of_its_samples():
    (z, y), weight = imbalanced(), torch.tensor([1.0, 0.0, 3.0])
    expected = np.average(class_terms(z, y), weights=weight * y.bincount())
    assert GCCSLoss(weight, rescale=False)(z, y).item() == pytest.approx(expected)


@pytest.mark.parametrize("soft", [False, True])
def test_inverse_frequency_weights_balance_the_classes_once(soft):
    z, y = imbalanced()
    labels, weight = one_hot(y).double() if soft else y, len(y) / (3 * y.bincount())
    assert GCCSLoss(weight=weight)(z, labels).item() == pytest.approx(GCCSLoss()(z, labels).item())


@pytest.mark.parametrize("target", ["round", "narrow"])
@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("weight", [None, torch.tensor([1.0, 2.0, 5.0]).double()])
def test_the_reductions_relate_as_cross_entropys_do(weight, soft, target):
    z, y = imbalanced()
    labels = torch.rand_like(z).softmax(dim=1) if soft else y.index_fill(0, torch.arange(3), -100)
    shared = {"weight": weight, "label_smoothing": 0.1}
    each, total, mean = (
        GCCSLoss(reduction=name, target=target, **shared)(z, labels)
        for name in ("none", "sum", "mean")
    )
    divisor = cross_entropy(z, labels, reduction="sum", **shared) / cross_entropy(
        z, labels, **shared
    )
    assert each.shape == y.shape and (soft or not each[:3].any())
    assert each.sum().item() == pytest.approx(total.item())
    assert mean.item() == pytest.approx((total / divisor).item())


def test_a_samples_own_loss_shows_how_far_it_is():
    z, y = batch()
    z[4] = z[4].roll(1)
    assert GCCSLoss(reduction="none")(z, y).argmax() == 4


def test_ignored_samples_take_no_part():
    z, y = batch()
    y[:5] = -100
    loss = GCCSLoss(cross_entropy=1.0)
    assert loss(z, y).item() == pytest.approx(loss(z[5:], y[5:]).item())
    assert loss(z, torch.full_like(y, -100)).item() == 0


def test_soft_labels_move_each_centre():
    z, y = batch()
    soft = 0.7 * one_hot(y).double() + 0.3 * one_hot(y[torch.randperm(len(y))]).double()
    as_if_hard = z - 7 * soft + 7 * one_hot(y)
    assert GCCSLoss(**FORMULA)(z, soft).item() == pytest.approx(class_terms(as_if_hard, y).sum())


def test_smoothing_equals_smoothed_labels():
    z, y = batch()
    smoothed = 0.9 * one_hot(y).double() + 0.1 / 3
    expected = GCCSLoss()(z, smoothed).item()
    assert GCCSLoss(label_smoothing=0.1)(z, y).item() == pytest.approx(expected)


@pytest.mark.parametrize("soft", [False, True])
def test_added_term_is_pytorchs_cross_entropy(soft):
    z, y = batch(spread=4)
    labels = torch.rand_like(z).softmax(dim=1) if soft else y
    shared = {"weight": torch.tensor([1.0, 2.0, 5.0]).double(), "label_smoothing": 0.1}
    added = GCCSLoss(cross_entropy=3, **shared)(z, labels) - GCCSLoss(**shared)(z, labels)
    assert added.item() == pytest.approx(3 * cross_entropy(z, labels, **shared).item())


@pytest.mark.parametrize(
    ("z", "y", "message"),
    [
        (torch.zeros(2, 3), torch.tensor([0, 3]), "from 0 to 2"),
        (torch.zeros(2, 3), torch.tensor([0, -1]), "from 0 to 2"),
        (torch.zeros(2, 1), torch.tensor([0, 0]), "at least 2 classes"),
        (torch.zeros(0, 3), torch.zeros(0).long(), "empty"),
        (torch.zeros(2, 3), torch.tensor([0.0, 1.0]), "integer"),
        (torch.zeros(2, 3), torch.tensor([[0], [1]]), "2 class indices"),
        (torch.zeros(2, 3), torch.ones(2, 3), "sum to 1"),
        (torch.zeros(2, 3, 4, 4), torch.zeros(2, 4, 4).long(), "per-pixel"),
    ],
)
def test_bad_batches(z, y, message):
    with pytest.raises(ValueError, match=message):
        GCCSLoss()(z, y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reduction": "batchmean"}, "mean, sum, none"),
        ({"target_std": 0}, "target_std"),
        ({"kurtosis": "abs"}, "signed, absolute"),
        ({"label_smoothing": 1}, "below 1"),
        ({"weight": torch.tensor([-1.0, 1.0])}, "non-negative"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        GCCSLoss(**options)


def test_the_narrow_target_is_the_documented_formula():
    z, y = batch(classes=30, each=5, spread=0.3)
    across = 0
    for row, label in zip(z.tolist(), y.tolist(), strict=True):
        own = row.pop(label)
        across += (own - 7 - np.log(np.mean(np.exp(row)))) ** 2 / (2 * 7) / len(y)
    published = class_terms(z, y).mean() * 0.1**2 / 7
    assert GCCSLoss()(z, y).item() == pytest.approx(published / 30 + across)
    assert GCCSLoss(target="round")(z, y).item() == pytest.approx(published)
    assert GCCSLoss(**FORMULA)(z, y).item() == pytest.approx(class_terms(z, y).sum())
    larger = GCCSLoss(target_mean=70, target_std=1)(10 * z, y)
    assert larger.item() == pytest.approx(10 * (published / 30 + across))


@pytest.mark.filterwarnings("error")
def test_the_narrow_target_has_its_optimum_at_a_soft_labels_centre():
    labels = torch.rand(3, 100).mul(9).softmax(dim=1)
    z = (7 * labels).requires_grad_()
    GCCSLoss()(z, labels).backward()
    assert z.grad.abs().max() < 1e-6


def test_many_classes_get_no_full_covariance():
    z, y = torch.randn(4, 200), torch.arange(4)
    with pytest.raises(ValueError, match="at most 128"):
        GCCSLoss(covariance="full")(z, y)


def test_21841_classes_need_under_a_gigabyte():
    script = """
import resource, sys, torch, gccs_plugin
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
before = peak()
model = gccs_plugin.wrap(torch.nn.Linear(16, 2), 21841)
z = model(torch.randn(256, 16))
model.criterion(cross_entropy=1)(z, torch.randint(21841, (256,))).backward()
model.head.distances(z.detach())
print((peak() - before) * (1 if sys.platform == "darwin" else 1024))
"""
    assert int(python("-c", script)) < 10**9
