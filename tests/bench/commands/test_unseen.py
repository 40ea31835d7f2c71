"""What a model was trained on: recorded in its checkpoint, stated by its user, or assumed."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from gccs_bench.cli import main
from gccs_plugin._support.files import checkpoint_bytes, read_checkpoint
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
    assert done.status == 0 and ASSUMED in done.text.partition("robust accuracy")[2]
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
        flags = ["--validation-set=new", "--epochs=10", "--max-clean-drop=1", *stated]
        assert main([*command, *flags]) == 0 and min(reported()) >= 340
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


READER = """
from torch.utils.data import Subset
from torchvision import datasets, transforms as T

def sets():
    files = datasets.ImageFolder("photos", T.Compose([{}, T.ToTensor()]))
    rows = {{"train": [at for at in range(40) if at % 4], "test": range(0, 40, 4)}}
    return {{name: Subset(files, rows[name]) for name in rows}}
"""
CROPPED = "T.Resize(24), T.CenterCrop(24)"
BLIND = "nothing says which of those it has seen"


def save_photos(root, numbers):
    for number in numbers:
        coarse = np.random.default_rng(number).integers(0, 256, (3, 4, 3), np.uint8)
        (folder := Path(root, "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        photo = Image.fromarray(coarse).resize((40, 30), Image.Resampling.BICUBIC)
        photo.save(folder / f"{number:03}.png")


@pytest.fixture
def train_through(monkeypatch):
    """Train the model `m` on 30 of the 40 files in `photos`, through these transforms."""

    def train(transforms):
        save_photos("photos", range(40))
        Path("reader.py").write_text(READER.format(transforms))
        monkeypatch.delitem(sys.modules, "reader", raising=False)
        flags = ["--dataset=reader:sets", "--defense=cross-entropy", "--epochs=1", "--out=m"]
        assert main(["train", *flags]) == 0

    return train


@pytest.mark.parametrize("transforms", [CROPPED, "T.RandomHorizontalFlip()"])
def test_a_record_of_transformed_images_proves_nothing(gccs_audit, train_through, transforms):
    """Half of the flipped images are recognised, which says nothing about the others."""
    train_through(transforms)
    for flags in ([], ["--trained-on=reader:sets"]):
        done = gccs_audit("m", "--dataset=photos", "--eps=0", *flags)
        assert done.status == 2 and BLIND in done.text


def test_hardening_and_a_table_stop_on_such_a_record_too(capsys, train_through):
    train_through(CROPPED)
    harden = ["harden", "m", "--dataset=photos", *HARDEN]
    table = ["table", "--checkpoint=m", "--dataset=photos", "--defenses=gccs", "--out=table"]
    for command in (harden, [*harden, "--trained-on=reader:sets"], table):
        assert main(command) == 2 and BLIND in capsys.readouterr().err
    save_photos("new", range(40, 60))
    main([*harden, "--validation-set=new", "--epochs=1"])
    sources = json.loads(Path("hard/before/audit.json").read_text())["sources"]
    assert len(sources) == 10


def test_an_older_checkpoint_from_a_function_proves_nothing_either(gccs_audit, train_through):
    train_through(CROPPED)
    tensors, config = read_checkpoint(Path("m"))
    del config["training"]["prepared"]
    Path("older").write_bytes(checkpoint_bytes(tensors, config))
    assert BLIND in gccs_audit("older", "--dataset=photos", "--eps=0").text


def test_a_record_of_cropped_arrays_proves_nothing(gccs_audit):
    save_photos("photos", range(40))
    files = sorted(Path("photos").glob("*/*"))
    x = np.stack([np.asarray(Image.open(file))[:24, :24] for file in files])
    np.savez("crops.npz", x=x, y=[file.parent.name for file in files])
    assert main(["train", "--dataset=crops.npz", "--epochs=1", "--out=m"]) == 0
    assert BLIND in gccs_audit("m", "--dataset=photos", "--eps=0").text
    assert len(gccs_audit("m", "--dataset=crops.npz", "--eps=0").report["survived"]) == 8


@pytest.mark.parametrize("transforms", ["T.Lambda(lambda image: image)", "T.Resize((24, 24))"])
def test_a_record_that_finds_all_its_images_proves_the_rest_unseen(
    gccs_audit, train_through, transforms
):
    train_through(transforms)
    held_out = sorted(int(file.stem) for file in sorted(Path("photos").glob("*/*"))[::4])
    for flags in ([], ["--trained-on=reader:sets"]):
        done = gccs_audit("m", "--dataset=photos", "--eps=0", *flags)
        assert audited() == held_out and ASSUMED not in done.text


def test_images_that_the_user_states_to_be_unseen_are_audited(gccs_audit, train_through):
    train_through(CROPPED)
    for folder in ("new", "split/test"):
        save_photos(folder, range(40, 50))
    for data in (["reader:sets"], ["split"], ["split/test"], ["new", "--trained-on=photos"]):
        assert len(gccs_audit("m", "--eps=0", "--dataset", *data).report["survived"]) == 10
