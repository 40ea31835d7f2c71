"""An audit stops where the model is plainly more accurate on another input."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import gccs_plugin
import linear
from gccs_bench import audit
from gccs_bench.cli import main
from support import Then, accuracy, kinds, save_images

pytestmark = pytest.mark.usefixtures("in_tmp")

MEAN, STD = (
    torch.tensor(part)[:, None, None] for part in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
)
_generator = torch.Generator().manual_seed(0)
PATTERNS = 0.35 + 0.3 * torch.rand(12, 3, 1, 2, generator=_generator).repeat(1, 1, 4, 2)
Y = torch.arange(12).repeat(20)
X = ((PATTERNS[Y] + 0.05 * torch.randn(240, 3, 4, 4, generator=_generator)) * 255).round() / 255
AS_TEXT = sorted(range(12), key=str)


def nearest_pattern(prepare=lambda x: x, order=slice(None)):
    """A classifier for images that went through `prepare`."""
    centres = prepare(PATTERNS[order]).flatten(1)
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 12)).eval()
    model[1].weight.data, model[1].bias.data = centres, -centres.square().sum(dim=1) / 2
    return model


@pytest.fixture
def network():
    Path("colour_net.py").write_text(
        "from torch import nn\ndef build(): return nn.Sequential(nn.Flatten(), nn.Linear(48, 12))"
    )
    return "--model=colour_net:build"


TRAINED_WITH = {
    "ImageNet's statistics": (lambda x: (x - MEAN) / STD, slice(None)),
    "halves": (lambda x: 2 * x - 1, slice(None)),
    "bytes": (lambda x: 255 * x, slice(None)),
    "BGR": (lambda x: x.flip(1), slice(None)),
    "classes sorted as text": (lambda x: x, AS_TEXT),
    "classes in any order": (lambda x: x, [5, 3, 0, 11, 1, 2, 4, 7, 6, 9, 10, 8]),
    "both": (lambda x: (x - MEAN) / STD, AS_TEXT),
}


def true_accuracy(prepare, order):
    return accuracy(nearest_pattern(prepare), prepare(X), Y)


@pytest.mark.parametrize("case", TRAINED_WITH)
def test_the_command_stops_and_the_flags_that_it_gives_are_right(gccs_audit, network, case):
    save_images("data", X, Y)
    torch.save(nearest_pattern(*TRAINED_WITH[case]).state_dict(), "weights.pt")
    command = ["weights.pt", network, "--dataset=data", "--eps=0"]
    done, expected = gccs_audit(*command), true_accuracy(*TRAINED_WITH[case])
    assert done.status == 2 and "Traceback" not in done.text, done.text
    wrong, right = map(float, re.findall(r"([\d.]+)%", done.text))
    assert wrong < 80 and right == pytest.approx(100 * expected, abs=2)
    better, as_it_is = re.search(r"likely to be (.*)\n.* pass (.*)", done.text).groups()

    mended = gccs_audit(*command, *shlex.split(better))
    assert mended.report["clean"] == pytest.approx(right / 100, abs=1e-3)
    assert "doubtful input" not in kinds(mended.report["warnings"])
    obeyed = gccs_audit(*command, *shlex.split(as_it_is))
    assert obeyed.report["clean"] == pytest.approx(wrong / 100, abs=1e-3)
    assert "doubtful input" in kinds(obeyed.report["warnings"])


@pytest.mark.parametrize(
    ("case", "advice", "arguments"),
    [
        ("halves", "normalize=", {"normalize": (0.5, 0.5)}),
        ("BGR", "channel_order='bgr'", {"channel_order": "bgr"}),
        ("classes sorted as text", r"classes=\[0, 1, 4, 5,", {"classes": np.argsort(AS_TEXT)}),
    ],
)
def test_python_raises(case, advice, arguments):
    model = nearest_pattern(*TRAINED_WITH[case])
    with pytest.raises(ValueError, match=advice):
        audit(model, X, Y, eps=0)
    report = audit(model, X, Y, eps=0, **arguments)
    assert report.clean == pytest.approx(true_accuracy(*TRAINED_WITH[case])) and not report.warnings


def test_normalising_twice_is_caught():
    model = Then(nearest_pattern(lambda x: 2 * x - 1), before=lambda x: 2 * x - 1)
    (warning,) = (
        one
        for one in audit(model, X, Y, eps=0, normalize=(0.5, 0.25)).warnings
        if one.kind == "doubtful input"
    )
    assert "normalize=False" in warning


def test_an_untrained_model_is_audited(digits):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    x, y = digits.test.tensors()
    assert audit(model, x, y, eps=0).clean == pytest.approx(accuracy(model, x, y))


def test_a_weak_model_with_the_wrong_input_is_stopped():
    """Half of its labels are noise, and its outputs are far too timid."""
    model = Then(nearest_pattern(*TRAINED_WITH["halves"]), after=lambda z: z / 100)
    noisy = torch.where(torch.arange(len(Y)) < 120, Y, torch.randint(12, Y.shape))
    with pytest.raises(ValueError, match="normalize="):
        audit(model, X, noisy, eps=0)


def wrapped_as_stated():
    return gccs_plugin.wrap(nearest_pattern(*TRAINED_WITH["halves"]), 12, normalize=False)


def test_what_wrap_was_told_is_stated():
    """The model would be more accurate on other input, as an adversarially trained one can be."""
    model = wrapped_as_stated()
    report = audit(nn.DataParallel(model), X, Y, eps=0)
    assert report.clean == pytest.approx(accuracy(model, X, Y))
    assert "doubtful input" in [warning.kind for warning in report.warnings]
    with pytest.raises(ValueError, match="normalize="):
        audit(gccs_plugin.wrap(model.backbone, 12), X, Y, eps=0)


@pytest.mark.parametrize("form", ["checkpoint", "state dict", "function"])
def test_the_command_obeys_wrap_too(gccs_audit, network, form):
    save_images("data", X, Y)
    model, arguments = wrapped_as_stated(), ["saved", network]
    if form == "checkpoint":
        gccs_plugin.save(model, "saved")
    elif form == "state dict":
        torch.save(model.state_dict(), "saved")
    else:
        arguments = [f"{__name__}:wrapped_as_stated"]
    done = gccs_audit(*arguments, "--dataset=data", "--eps=0")
    assert done.status == 0, done.text
    assert done.report["clean"] == pytest.approx(accuracy(model, X, Y))


def test_a_stop_never_advises_against_what_was_stated():
    model = nearest_pattern(*TRAINED_WITH["both"])
    with pytest.raises(ValueError, match="classes=") as stop:
        audit(model, X, Y, eps=0, normalize=(0.4, 0.25))
    assert "normalize=" not in str(stop.value)


def test_a_table_stops_before_it_trains(network, capsys):
    np.savez("data.npz", x_train=X[:120], y_train=Y[:120], x_test=X[120:], y_test=Y[120:])
    torch.save(nearest_pattern(*TRAINED_WITH["halves"]).state_dict(), "weights.pt")
    flags = ["--dataset=data.npz", network, "--checkpoint=weights.pt"]
    assert main(["table", *flags, "--out=out"]) == 2
    printed = capsys.readouterr().err
    assert "weights.pt: The input looks wrong" in printed and "Tuning" not in printed


def test_a_model_that_squeezes_its_output():
    model = Then(linear.trained(), after=torch.squeeze)
    report = audit(model, linear.X, linear.Y, eps=linear.EPS, batch_size=7)
    assert torch.equal(report.survived, linear.survivors())
