"""A model's files can be passed on: the thumbnails of its images are in a file beside them."""

import base64
import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
from PIL import Image
from safetensors import safe_open

import gccs_bench
from gccs_bench.cli import main
from linear import X, Y, build
from support import ROOT, save_images

pytestmark = pytest.mark.usefixtures("in_tmp", "short_search")

OLDER = ROOT / "tests/data/with-sketches.safetensors"  # Both were trained on the first 30 images.
STORED = ROOT / "tests/data/with-digests.safetensors"
MODEL = "--model=linear:build"
TRAIN = ["train", "--dataset=data", MODEL, "--defense=cross-entropy", "--epochs=1", "--out=m"]
HARDEN = [
    "--eps=0.1",
    "--epochs=10",
    "--learning-rate=0.01",
    "--max-clean-drop=1",
    "--effort=quick",
]
TABLE = ["--epochs=1", "--tuning=never", "--effort=quick", "--curve-images=0", "--attacks=pgd"]
EXACT_ONLY = "but for exact copies"


def strip_sketches(old, new):
    """These are the changelog's lines."""

    def without_sketches(entries):
        return {key: value for key, value in entries.items() if key != "sketches"}

    with safe_open(old, "pt") as file:
        metadata = file.metadata()
    for key in metadata.keys() & {"gccs_plugin", "gccs_hardening"}:
        metadata[key] = json.dumps(json.loads(metadata[key], object_hook=without_sketches))
    safetensors.torch.save_file(safetensors.torch.load_file(old), new, metadata)


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def models_with_sketches(folder):
    files = list(Path(folder).rglob("*.safetensors"))
    assert files
    return [file for file in files if "sketch" in str(metadata_of(file))]


@pytest.fixture
def data():
    save_images("data/train", X[:30], Y[:30])
    save_images("data/test", X[30:], Y[30:], start=30)


@pytest.fixture
def audited(gccs_audit):
    """Audit a model on all 50 images as JPEGs, for how many it leaves in and what it prints."""
    save_images("jpegs", X, Y)
    for file in Path("jpegs").rglob("*.png"):
        Image.open(file).save(file.with_suffix(".jpg"), quality=95)
        file.unlink()

    def audit(model):
        done = gccs_audit(model, MODEL, "--dataset=jpegs", "--eps=0")
        return len(done.report["survived"]), EXACT_ONLY in done.text

    return audit


def test_a_checkpoint_holds_a_digest_of_each_image_and_no_more(data, audited):
    assert main(TRAIN) == 0
    training = json.loads(metadata_of("m")["gccs_plugin"])["training"]
    pixels = (
        np.asarray(Image.open(file).convert("RGB")) for file in Path("data").glob("train/*/*")
    )
    digests = sorted(hashlib.sha256(one.tobytes()).digest()[:8] for one in pixels)
    assert base64.b64decode(training.pop("images")) == b"".join(digests)
    assert max(len(json.dumps(value)) for value in training.values()) < 30 * 32
    assert audited("m") == (20, False)
    Path("m.sketches").unlink()
    assert audited("m") == (50, True)


def test_a_stored_sketch_file_opens(audited):
    assert audited(STORED) == (20, False)


@pytest.mark.parametrize("fault", ["another model's", "damaged"])
def test_a_sketch_file_counts_only_for_the_images_that_the_model_records(audited, fault):
    shutil.copy(STORED, "given")
    save_images("data/train", X[30:], Y[30:])
    save_images("data/test", X[:1], Y[:1])
    assert main(TRAIN) == 0
    sketches = Path("m.sketches").read_text()
    if fault == "damaged":
        sketches = Path(f"{STORED}.sketches").read_text().replace('[["', '[["AAAA')
    Path("given.sketches").write_text(sketches)
    assert audited("given") == (50, True)


def test_a_users_file_of_that_name_is_never_replaced(data, capsys):
    Path("m.sketches").write_text("my own")
    assert main([*TRAIN, "--overwrite"]) == 0 and Path("m.sketches").read_text() == "my own"
    assert "No sketches were written" in capsys.readouterr().err


def test_a_table_and_hardening_keep_thumbnails_out_of_their_folders(digits, audited, in_tmp):
    """The older checkpoint's own thumbnails are not passed on either, nor is an absolute path."""
    save_images("data/train", X[:30], Y[:30])
    save_images("data/test", *digits.test[-100:].tensors())
    older = shutil.copy(OLDER, in_tmp / "older.safetensors")
    given = [f"--dataset={in_tmp / 'data'}", MODEL]
    table = ["table", "--defenses=cross-entropy", f"--checkpoint={older}", *TABLE]
    assert main([*table, *given, f"--out={in_tmp / 'out/table'}"]) == 0
    assert main(["harden", str(older), *given, *HARDEN, f"--out={in_tmp / 'out/hard'}"]) == 0
    assert models_with_sketches("out") == []
    sketch_files = sorted(Path("out").rglob("*sketches*"))
    assert sketch_files == [Path("out/hard.sketches"), Path("out/table.sketches")]
    written = [file for file in Path("out").rglob("*") if file.is_file()]
    assert not [file for file in written if str(in_tmp).encode() in file.read_bytes()]
    assert audited("out/table/checkpoints/cross-entropy-seed0.safetensors") == (20, False)
    assert audited("out/hard") == (20, False)


def test_the_changelogs_lines_strip_older_models(audited):
    Path("stripped").mkdir()
    for old in (OLDER, ROOT / "tests/data/hardened-1.safetensors"):
        assert "sketches" in str(metadata_of(old))
        strip_sketches(old, Path("stripped", old.name))
    assert models_with_sketches("stripped") == []
    before, after = (
        gccs_bench.load(path, backbone=build()) for path in (OLDER, f"stripped/{OLDER.name}")
    )
    assert before(X).equal(after(X))
    assert audited(OLDER) == (20, False) and audited(f"stripped/{OLDER.name}") == (50, True)
    assert audited("stripped/hardened-1.safetensors")[0] == 50
