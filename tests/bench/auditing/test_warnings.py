"""Each warning, with a model built to earn it."""

import pytest
import torch

import linear
from gccs_bench import audit
from support import Then, kinds


def quantised(x):
    return (x * 64).round() / 64


def with_reversed_gradient(x):
    return 2 * x.detach() - x


@pytest.fixture
def few(images):
    return images[0][:30], images[1][:30]


@pytest.mark.parametrize("name", ["cross-entropy", "gccs", "jacobian", "pgd-at", "trades"])
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.5)])
@pytest.mark.slow
def test_sound_models_earn_none(trained, images, name, norm, eps):
    assert audit(trained(name), *images, eps=eps, norm=norm).warnings == []


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"after": lambda z: 100 * z}, {"saturated softmax", "stock PGD misleads"}),
        ({"after": lambda z: z.softmax(dim=1)}, {"probabilities"}),
        ({"after": lambda z: z + 0.1 * torch.randn_like(z)}, {"random outputs"}),
        ({"after": lambda z: z - z.mean(dim=0)}, {"random outputs"}),
        ({"after": lambda z: z + 1e3 * torch.eye(10)[4]}, {"constant prediction"}),
        ({"before": quantised}, {"dead gradients", "black box wins", "unbounded eps"}),
        ({"before": lambda x: x + (x - x).sqrt()}, {"dead gradients"}),
        ({"before": with_reversed_gradient}, {"black box wins", "unbounded eps"}),
        ({"after": torch.Tensor.detach}, {"no gradient"}),
        ({"before": lambda x: torch.from_numpy(x.numpy())}, {"no gradient"}),
    ],
)
@pytest.mark.slow
def test_flawed_models(trained, few, change, expected):
    model = Then(trained("cross-entropy"), **change)
    assert expected <= kinds(audit(model, *few, eps=0.15).warnings)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.13), ("l2", 0.8)])
def test_without_gradients_the_search_still_comes_close(trained, few, norm, eps):
    model = trained("cross-entropy")
    truth = audit(model, *few, eps=eps, norm=norm)
    blind = audit(Then(model, torch.Tensor.detach), *few, eps=eps, norm=norm)
    assert truth.robust < 0.5
    assert blind.robust <= truth.robust + 0.15


def test_probabilities_are_attacked_as_well_as_logits(trained, images):
    model = trained("cross-entropy")
    softmax = Then(model, lambda z: z.softmax(dim=1))
    robust = [audit(version, *images, eps=0.1).robust for version in (model, softmax)]
    assert robust[1] == pytest.approx(robust[0], abs=0.011)


def test_a_surrogate_sees_through_masking(trained, few):
    smooth = trained("cross-entropy")
    report = audit(Then(smooth, before=quantised), *few, eps=0.15, surrogate=smooth)
    assert report.by_attack["transfer"] < report.by_attack["long"] - 0.4
    assert "black box wins" in kinds(report.warnings)


class Corridor(torch.nn.Module):
    """Near misses that never fall, beside flat images that fall after a long walk.

    The first pixel says which kind an image is. In a flat one, each pixel has a gradient only
    once all before it are raised, and the rival wins when all are.
    """

    def forward(self, x):
        near_miss, moved = x.flatten(1)[:, 0] > 0.5, (x.flatten(1)[:, 1:] - 0.5) / 0.1
        raised = (moved > 0).cumprod(dim=1)
        reached = torch.nn.functional.pad(raised[:, :-1], (1, 0), value=1)
        flat = 0.1 * (reached * moved).mean(dim=1) + 2 * raised[:, -1]
        competitor = torch.where(near_miss, 0.95 * moved[:, 0], flat)
        return torch.stack([torch.ones_like(competitor), competitor], dim=1)


def test_long_runs_find_what_the_near_misses_hide():
    x = torch.full((60, 1, 6, 8), 0.5)
    x[:45, 0, 0, 0], x[45:, 0, 0, 0] = 0.9, 0.1
    report = audit(Corridor(), x, torch.zeros(60).long(), eps=0.1)
    assert report.by_attack["restarts"] > 0.9
    assert report.by_attack["long"] == report.robust == 45 / 60


def test_with_a_surrogate_none_is_asked_for():
    net = linear.trained()
    report = audit(Then(net, torch.Tensor.detach), linear.X, linear.Y, eps=0.5, surrogate=net)
    assert "transfer" in report.by_attack and kinds(report.warnings) == {"no gradient"}
    assert "only" not in report.warnings[0] and "surrogate=" not in report.warnings[0]


def test_accuracy_near_chance_names_the_likely_causes():
    (warning,) = audit(linear.trained(), linear.X, torch.randint(10, (50,)), eps=0).warnings
    assert "near chance" in warning and "normalisation" in warning and "class order" in warning


@pytest.mark.parametrize("scale", [255, 16])
def test_nearly_black_images(scale):
    assert "narrow range" in kinds(
        audit(linear.trained(), linear.X / scale, linear.Y, eps=0, normalize=False).warnings
    )


def test_raw_images_that_are_said_to_be_normalised():
    options = {"normalize": (linear.MEAN, linear.STD), "already_normalized": True, "eps": 0}
    report = audit(linear.for_normalised_input(), linear.X, linear.Y, **options)
    assert "not normalised" in kinds(report.warnings)


@pytest.mark.parametrize("prepared", [lambda model: model, lambda m: torch.jit.trace(m, linear.X)])
def test_one_sigmoid_output_is_read_as_a_probability(prepared):
    two, y = linear.trained(2), linear.Y % 2
    expected = audit(two, linear.X, y, eps=0.05)
    report = audit(prepared(Then(two, lambda z: z.diff().sigmoid())), linear.X, y, eps=0.05)
    assert torch.equal(report.survived, expected.survived) and report.clean == expected.clean
    assert 0.1 < report.robust < report.clean


def test_small_logits_are_not_taken_for_probabilities():
    model = Then(linear.trained(2), lambda z: 0.25 * z.diff().sigmoid())  # Always class 1.
    assert audit(model, linear.X, torch.ones_like(linear.Y), eps=0).clean == 1
