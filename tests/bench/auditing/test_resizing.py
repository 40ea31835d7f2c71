"""Resizing is stated, recorded or checked. torchvision's transforms are the oracle."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from torch import nn
from torchvision import transforms

import gccs_bench
from gccs_bench.cli import main
from support import accuracy, save_images

pytestmark = pytest.mark.usefixtures("in_tmp")

COMMAND = ["weights.pt", "--model=wide_net:build", "--dataset=photos", "--eps=0"]
NETWORK = """
from torch import nn
def build(): return nn.Sequential(nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.Linear(64, 10))
"""
PIPELINES = {
    "squash": transforms.Resize((8, 8)),
    "crop": transforms.Compose(
        [transforms.Resize(8, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(8)]
    ),
}


def stretched(x):
    return (transforms.Resize((16, 32))(x) * 255).round() / 255


def through(pipeline, x):
    steps = transforms.Compose([transforms.ToPILImage(), pipeline, transforms.ToTensor()])
    return torch.stack([steps(one + 1e-4) for one in x])


@pytest.fixture
def trained_with(digits):
    """It writes the photographs and the weights, and returns the true accuracy."""
    Path("wide_net.py").write_text(NETWORK)
    (x, y), (test, labels) = digits.train.sample(600).tensors(), digits.test.sample(150).tensors()
    save_images("photos", stretched(test), labels)

    def train(mode):
        model = nn.Sequential(nn.Identity(), nn.Flatten(), nn.Linear(64, 10))
        optimizer, seen = (
            torch.optim.Adam(model.parameters(), 0.1),
            through(PIPELINES[mode], stretched(x)),
        )
        for _ in range(100):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(seen), y).backward()
            optimizer.step()
        torch.save(model.state_dict(), "weights.pt")
        return accuracy(model, through(PIPELINES[mode], stretched(test)), labels)

    return train


def test_a_wrong_resizing_stops_and_the_flags_that_it_gives_are_right(gccs_audit, trained_with):
    expected = trained_with("squash")
    done = gccs_audit(*COMMAND, "--image-size=8")
    assert done.status == 2 and "(--resize crop)" in done.text
    better, as_it_is = re.search(r"likely to be (.*)\n.* pass (.*)", done.text).groups()
    assert better == "--image-size 8 --resize squash"
    assert gccs_audit(*COMMAND, *shlex.split(better)).report["clean"] == pytest.approx(expected)
    obeyed = gccs_audit(*COMMAND, *shlex.split(as_it_is))
    assert obeyed.report["clean"] < expected - 0.2 and "doubtful input" in obeyed.text


def test_an_audit_of_a_few_images_is_checked_on_more(gccs_audit, trained_with):
    trained_with("squash")
    done = gccs_audit(*COMMAND, "--image-size=8", "--attack-images=1")
    assert done.status == 2 and "on 120 images" in done.text


def test_the_right_resizing_needs_no_flag(gccs_audit, trained_with):
    expected = trained_with("crop")
    done = gccs_audit(*COMMAND, "--image-size=8")
    assert done.report["clean"] == pytest.approx(expected, abs=0.02)


def test_no_resizing_needs_one_size(gccs_audit, trained_with):
    trained_with("crop")
    done = gccs_audit(*COMMAND, "--image-size=8", "--resize=none")
    assert done.status == 2 and "8×8 and 16×32 differ" in done.text


def test_a_stated_size_may_pass_the_limit(gccs_audit, trained_with):
    expected = trained_with("squash")
    done = gccs_audit(*COMMAND, "--image-size=520", "--resize=squash", "--attack-images=20")
    assert "1×520×520" in done.text and done.report["clean"] > expected - 0.2


def test_a_checkpoint_records_its_resizing(gccs_audit, digits):
    (x, y), (test, labels) = digits.train.sample(300).tensors(), digits.test.sample(100).tensors()
    save_images("photos/train", stretched(x), y)
    save_images("photos/test", stretched(test), labels)
    flags = ["--dataset=photos", "--image-size=8", "--resize=squash", "--epochs=8"]
    assert main(["train", *flags, "--out=m"]) == 0
    expected = accuracy(gccs_bench.load("m"), through(PIPELINES["squash"], stretched(test)), labels)
    done = gccs_audit("m", "--dataset=photos", "--eps=0")
    assert done.report["clean"] == pytest.approx(expected) and "(--resize squash)" in done.text
