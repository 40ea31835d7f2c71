"""Models whose gradients lie, each beside an honest twin that gives the same outputs."""

import io

import pytest
import torch
from PIL import Image
from scipy.stats import norm as gaussian
from torch import nn
from torchvision.transforms.functional import to_pil_image, to_tensor

import linear
from gccs_bench import audit
from support import Then, counting, kinds


def half_through(change):
    def before(x):
        return torch.cat([x[:, :, :4], change(x[:, :, 4:])], dim=2)

    return before


@torch.no_grad()
def copied_without_grad(x):
    return x * 1


class Rippled(torch.autograd.Function):
    """Its gradient is right, but nothing outside can see what it calls."""

    @staticmethod
    def forward(context, x):
        phase = 3000 * x.detach().numpy()
        context.slope = 1 + 6 * torch.from_numpy(phase).cos()
        return x + 0.002 * torch.from_numpy(phase).sin()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.slope


MASKS = {
    "detached": (half_through(torch.Tensor.detach), "wrong gradients"),
    "data": (half_through(lambda x: x.data), "wrong gradients"),
    "no_grad": (half_through(copied_without_grad), "wrong gradients"),
    "numpy": (half_through(lambda x: torch.from_numpy(x.detach().numpy())), "wrong gradients"),
    "half rounded": (half_through(lambda x: (x * 255).round() / 255), "wrong gradients"),
    "half coarse": (half_through(lambda x: (x * 32).round() / 32), "wrong gradients"),
    "floored": (lambda x: (x * 1000 + 0.5).floor_() / 1000, "wrong gradients"),
    "bytes": (lambda x: (x * 255 + 0.5).to(torch.uint8).float() / 255, "no gradient"),
    "ripples": (lambda x: x + 0.002 * torch.sin(3000 * x), "rough gradients"),
    "hidden ripples": (Rippled.apply, "rough gradients"),
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.slow
def test_a_masked_model_is_warned_about_and_broken_like_its_twin(name):
    mask, warning = MASKS[name]
    report = audit(Then(linear.trained(), before=mask), linear.X, linear.Y, eps=0.15)
    assert warning in kinds(report.warnings)
    # At most one image of the 50, since each mask moves the pixels a little.
    assert abs(report.survived.sum() - linear.survivors(eps=0.15).sum()) <= 1


def through_jpeg(x):
    def saved(image):
        to_pil_image(image.detach() + 0.5 / 255).save(file := io.BytesIO(), "JPEG", quality=100)
        return to_tensor(Image.open(file))

    return torch.stack(list(map(saved, x)))


CUTS = {
    "JPEG": {"before": through_jpeg},
    "one-hot": {"after": lambda z: nn.functional.one_hot(z.argmax(dim=1), 10).float()},
    "index": {"after": lambda z: z.argmax(dim=1)},
    "index from max": {"after": lambda z: z.softmax(dim=1).max(dim=1, keepdim=True).indices},
    "scattered": {"after": lambda z: torch.zeros_like(z).scatter_(1, z.topk(1).indices, 9.0)},
}
# These are passes for each image. JPEG's bypass cannot see the last rounding steps, so its 8 near
# misses also get 640 gradient-free queries each, which adds 102. A label has no near misses.
MOST_PASSES = {"JPEG": 300, "one-hot": 200, "index": 120, "index from max": 120, "scattered": 120}


@pytest.mark.parametrize("name", CUTS)
def test_a_step_without_a_gradient_is_passed_at_the_usual_cost(name):
    model = Then(linear.trained(), **CUTS[name])
    with counting(model) as passes:
        report = audit(model, linear.X, linear.Y, eps=0.15)
    assert "no gradient" in kinds(report.warnings)
    assert sum(passes) < MOST_PASSES[name] * len(linear.X)
    assert abs(report.survived.sum() - linear.survivors(eps=0.15).sum()) <= (name == "JPEG")


def test_the_twin_earns_no_warning():
    report = audit(
        Then(linear.trained(), before=half_through(torch.clone)), linear.X, linear.Y, eps=0.15
    )
    assert not report.warnings and 0.2 < report.robust < report.clean - 0.2


def test_ripples_go_unmentioned_once_every_image_has_fallen():
    report = audit(Then(linear.trained(), before=Rippled.apply), linear.X, linear.Y, eps=0.6)
    assert report.robust == 0 and "rough gradients" not in kinds(report.warnings)


class Asleep(nn.Module):
    """Only the first unit has a gradient, and it leads away from the second, which can win."""

    def __init__(self, activation):
        super().__init__()
        self.activation = activation

    def forward(self, x):
        shift = (x.flatten(1) - 0.5).mean(dim=1, keepdim=True) / 0.1
        units = self.activation(torch.cat([1 - shift, shift - 0.4], dim=1) * 1.0)
        competitor = units @ torch.tensor([0.01, 50.0])
        return torch.stack([torch.ones_like(competitor), competitor], dim=1)


@pytest.mark.parametrize(
    "activation",
    [
        nn.ReLU(),
        nn.ReLU(inplace=True),
        nn.ReLU6(inplace=True),
        nn.functional.relu,
        torch.relu,
        torch.Tensor.relu_,
        lambda h: h.clamp(min=0),
        lambda h: nn.functional.leaky_relu(h, 1e-5),
    ],
)
def test_gradients_see_units_that_are_off(activation):
    x, y = torch.full((10, 1, 16, 16), 0.5), torch.zeros(10).long()
    report = audit(Asleep(activation), x, y, eps=0.1)
    assert report.by_attack["restarts"] == 0


@pytest.mark.slow
def test_a_random_models_expected_accuracy_is_reported():
    """Under Gaussian noise, a linear model's chance of being right has a closed form."""
    net, y = linear.trained(2), linear.Y % 2
    report = audit(Then(net, before=lambda x: x + 0.5 * torch.randn_like(x)), linear.X, y, eps=0.05)
    towards = (2 * y[:, None] - 1) * net[1].weight.data.diff(dim=0)

    def expected(x):
        margins = (2 * y - 1) * net(x).detach().diff()[:, 0]
        return gaussian.cdf(margins / (0.5 * towards.norm(dim=1))).mean()

    optimum = (linear.X - 0.05 * towards.sign().view(-1, 1, 8, 8)).clamp(0, 1)
    assert "random outputs" in kinds(report.warnings)
    assert report.clean == pytest.approx(expected(linear.X), abs=0.02)
    assert report.robust == pytest.approx(expected(report.adversarial), abs=0.02)
    assert expected(report.adversarial) == pytest.approx(expected(optimum), abs=0.005)
    assert report.robust < report.clean - 0.05


@pytest.mark.slow
def test_gradients_are_averaged_over_a_models_draws():
    """Each draw's gradient is mostly noise, whose mean is zero."""
    net = linear.trained()
    noisy = Then(net, before=lambda x: x + (x - x.detach()) * 3 * torch.randn_like(x))
    model = Then(noisy, lambda z: z + 0.01 * torch.randn_like(z))
    report = audit(model, linear.X, linear.Y, eps=0.15)
    assert report.robust <= linear.survivors(eps=0.15).double().mean() + 0.03


@pytest.mark.parametrize("activation", [lambda h: h * (h > 0), lambda h: h.where(h > 0, 0)])
def test_a_comparison_that_masks_nothing_earns_no_warning(trained, images, activation):
    model = trained("cross-entropy")
    for part in model.modules():
        if isinstance(part, nn.ReLU):
            part.forward = activation
    assert not audit(model, images[0][:30], images[1][:30], eps=0.1).warnings
