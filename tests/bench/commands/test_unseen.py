"""What a model was trained on: recorded in its checkpoint, stated by its user, or assumed."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from gccs_bench.cli import main
from linear import X, Y, build
from support import ROOT, save_images

pytestmark = pytest.mark.usefixtures("in_tmp", "short_search")

ASSUMED = "all its images were taken as unseen"
MODEL = ["linear:trained", "--dataset=data", "--eps=0"]
HARDEN = ["--eps=0.1", "--epochs=10", "--learning-rate=0.01", "--effort=quick", "--out=hard"]


def as_jpeg(root):
    for file in Path(root).rglob("*.png"):
        Image.open(file).save(file.with_suffix(".jpg"), quality=95)
        file.unlink()


def audited():
    sources = json.loads(Path("audit/audit.json").read_text())["sources"]
    return sorted(int(Path(source).stem) for source in sources)


def test_a_stored_checkpoint_recognises_its_training_images_saved_again(gccs_audit):
    """It was trained on the first 30."""
    save_images("data", X, Y)
    as_jpeg("data")
    stored = ROOT / "tests/data/with-sketches.safetensors"
    done = gccs_audit(stored, "--model=linear:build", "--dataset=data", "--eps=0")
    assert audited() == list(range(30, 50)) and ASSUMED not in done.text


def test_a_hardened_checkpoint_recognises_the_images_of_both_trainings(gccs_audit, digits):
    x, y = digits.train.sample(500).tensors()
    for name, rows in {"first": slice(200), "second": slice(200, 400)}.items():
        save_images(f"{name}/train", x[rows], y[rows])
        save_images(f"{name}/test", x[400:], y[400:])
    assert (
        main(["train", "--dataset=first", "--epochs=5", "--defense=cross-entropy", "--out=m"]) == 0
    )
    assert main(["harden", "m", "--dataset=second", "--max-clean-drop=0.5", *HARDEN]) == 0
    save_images("data", x, y)
    as_jpeg("data")
    gccs_audit("hard/checkpoint.safetensors", "--dataset=data", "--eps=0")
    reported = json.loads(Path("hard/after/audit.json").read_text())["sources"]
    assert audited() == sorted(400 + int(Path(source).stem) for source in reported)


def test_a_checkpoint_with_no_sketches_says_what_it_could_not_check(gccs_audit, digits):
    assert main(["train", "--epochs=1", "--out=m"]) == 0
    save_images("data", *digits.train[:30].tensors())
    save_images("data", *digits.test[:20].tensors(), start=30)
    as_jpeg("data")
    assert "but for exact copies" in gccs_audit("m", "--dataset=data", "--eps=0").text
    gccs_audit("m", "--dataset=data", "--eps=0", "--trained-on=digits")
    assert audited() == list(range(30, 50))


def test_the_result_says_that_the_images_were_taken_as_unseen(gccs_audit):
    save_images("data", X, Y)
    done = gccs_audit(*MODEL, "--fail-on-warning")
    assert done.status == 0 and ASSUMED in done.text.partition("worst case")[2]
    assert ASSUMED in json.loads(Path("audit/audit.json").read_text())["assumption"]
    assert ASSUMED in Path("audit/audit.html").read_text()
    save_images("split/test", X, Y)
    assert "unseen" not in gccs_audit("linear:trained", "--dataset=split").text


def test_hardening_asks_for_unseen_images(capsys, digits, gccs_audit):
    def reported():
        sources = json.loads(Path("hard/before/audit.json").read_text())["sources"]
        return [int(Path(source).stem) for source in sources]

    x, y = digits.train.sample(400).tensors()
    save_images("data", x[:340], y[:340])
    command = ["harden", "linear:trained", "--dataset=data", *HARDEN, "--epochs=1", "--overwrite"]
    assert main(command) == 2 and "as --validation-set" in capsys.readouterr().err
    save_images("seen", x[:60], y[:60])
    flags = ["--model=linear:build", "--mean=0.3", "--std=0.4", "--max-clean-drop=1", "--epochs=5"]
    torch.save(build().state_dict(), "untrained.pth")
    assert main(["harden", "untrained.pth", *command[2:], *flags, "--trained-on=seen"]) == 0
    gccs_audit("hard", "--model=linear:build", "--dataset=data", "--eps=0")
    assert audited() == sorted(reported()) and min(reported()) >= 60
    assert main([*command, "--trained-on=data"]) == 2
    save_images("new", x[340:], y[340:], start=340)
    for stated in ([], ["--trained-on=data"]):
        assert main([*command, "--validation-set=new", *stated]) < 2 and min(reported()) >= 340
        record = json.loads(Path("hard/hardening.json").read_text())
        assert record["settings"]["training_images"] == 340
        assert record["validation"]["images"] + len(reported()) == 60
    assert ASSUMED not in capsys.readouterr().out


@pytest.mark.parametrize(
    "layout", ["classes", "splits", "plain", "plain splits", "mixed", "arrays"]
)
def test_trained_on_leaves_those_images_out(gccs_audit, layout):
    save_images("data", X, Y)
    save_images("seen/train" if "splits" in layout else "seen", X[:30], Y[:30])
    if "splits" in layout:
        save_images("seen/test", X[30:], Y[30:], start=30)
    as_jpeg("seen")
    for file in list(Path("seen").rglob("*.jpg")):
        if "plain" in layout or (layout == "mixed" and int(file.stem) < 3):
            file.rename(file.parent.parent / file.name)
    if layout == "plain":
        for label in range(10):
            shutil.rmtree(f"seen/{label}")
    np.savez("seen.npz", x_train=X[:30], y_train=Y[:30], x_test=X[30:], y_test=Y[30:])
    done = gccs_audit(*MODEL, "--trained-on", "seen.npz" if layout == "arrays" else "seen")
    assert audited() == list(range(30, 50))
    assert "Left out 30" in done.text and ASSUMED not in done.text


@pytest.mark.parametrize(
    ("source", "message"),
    [("data", "Every test image"), ("nowhere", "not a file"), ("empty", "--trained-on empty")],
)
def test_trained_on_stops(gccs_audit, source, message):
    save_images("data", X, Y)
    Path("empty").mkdir()
    done = gccs_audit(*MODEL, "--trained-on", source)
    assert done.status == 2 and message in done.text
