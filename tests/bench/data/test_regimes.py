from pathlib import Path

import numpy as np
import pytest
import torch

from gccs_bench.cli import main
from gccs_bench.data.dataset import draw_training_images, sample_warnings
from gccs_bench.data.loading import load_dataset, with_validation
from gccs_bench.options.sections import Regime, Validation
from support import save_images

pytestmark = pytest.mark.usefixtures("in_tmp")


def positions(split):
    return set(split.positions.tolist())


@pytest.mark.parametrize("count", [200, None, 10**6])
def test_a_long_tail_falls_geometrically(digits, count):
    drawn = draw_training_images(digits.train, Regime(imbalance=20, train_images=count), 10, 0)
    sizes = drawn.labels.bincount().numpy()
    shares = np.geomspace(20, 1, 10)
    largest = 200 * 20 / shares.sum() if count == 200 else int((digits.train.labels == 0).sum())
    assert np.abs(sizes - largest * shares / 20).max() <= 0.5
    assert len(positions(drawn)) == len(drawn) and positions(drawn) <= positions(digits.train)


def test_exactly_the_asked_share_of_labels_is_wrong(digits):
    drawn = draw_training_images(digits.train, Regime(wrong_labels=0.3), 10, 0)
    shifts = (drawn.labels - digits.train.labels) % 10
    assert int((shifts > 0).sum()) == round(0.3 * len(drawn)) and len(shifts.unique()) == 10
    assert torch.equal(drawn.positions, digits.train.positions)


@pytest.mark.parametrize("imbalance", [1, 5])
def test_seeds_share_their_images_unless_resampled(digits, imbalance):
    regimes = (Regime(imbalance=imbalance, train_images=200, resample=own) for own in (False, True))
    fixed, fresh = (
        [positions(draw_training_images(digits.train, regime, 10, seed)) for seed in (1, 2)]
        for regime in regimes
    )
    assert fixed[0] == fixed[1] and len(fresh[0] & fresh[1]) < 70


def test_ten_folds_are_disjoint(digits):
    images = digits.train[torch.cat([(digits.train.labels == c).nonzero()[:50, 0] for c in (0, 1)])]
    folds = [images.hold_out(0.1, fold) for fold in range(10)]
    assert set().union(*(positions(held) for _, held in folds)) == positions(images)
    assert all(len(held) == 10 and not positions(rest) & positions(held) for rest, held in folds)


def test_held_out_images_leave_the_training_set(digits):
    data = with_validation(digits, Validation(hold_out=300))
    assert positions(data.validation) == positions(digits.train) - positions(data.train)
    assert abs(len(data.validation) - 300) <= 5 and data.fingerprint != digits.fingerprint


@pytest.fixture
def photos(digits):
    save_images("photos/train", *digits.train[:200].tensors())
    save_images("photos/test", *digits.test[:50].tensors())
    return load_dataset("photos")


def test_a_validation_folder_is_matched_by_class_name(photos, digits):
    x, y = digits.train[200:300].tensors()
    x, y = x[y > 6], y[y > 6]
    save_images("val", x, y)
    data = with_validation(photos, Validation(validation_set="val"))
    pixels, labels = data.validation.tensors()
    nearest = torch.cdist(pixels.flatten(1), x.flatten(1)).argmin(dim=1)
    assert torch.equal(labels, y[nearest]) and len(labels) == len(y)
    first, second = sorted(Path("val/7").iterdir())[:2]
    first.write_bytes(second.read_bytes())
    assert with_validation(photos, Validation(validation_set="val")).fingerprint != data.fingerprint


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--validation-set=photos/test", "are test images"),
        ("--validation-set=photos/train", "are training images"),
        ("--validation-set=photos", "has training images too"),
        ("--validation-set=other.npz", "has a class '12'"),
        ("--validation-set=missing", "not a file or a folder"),
        ("--validation-set=photos/test --hold-out=5", "either"),
        ("--hold-out=200", "leaves none"),
        ("--imbalance=0.02", "at least 1"),
        ("--imbalance=500", "no image"),
        ("--wrong-labels=30", "share below 1"),
        ("--resample", "needs --train-images"),
        ("--weight-averaging=20", "at most 1"),
        ("--tune=rat", "rate"),
        ("--tune-only --tuning=never", "need a stage"),
        ("--tune-only --defenses=cross-entropy=1", "anything to tune"),
    ],
)
def test_bad_input_is_refused_before_training(photos, capsys, flags, message):
    np.savez("other.npz", x=np.random.default_rng(0).random((2, 8, 8)), y=[1, 12])
    assert main(["table", "--dataset=photos", "--out=out", *flags.split()]) == 2
    assert message in capsys.readouterr().err and not Path("out").exists()


def test_the_first_images_of_a_sorted_set_draw_a_warning(digits):
    by_class = digits.test[digits.test.labels.argsort()]
    assert "have 1 of the 10 classes" in sample_warnings(by_class, 20, "first")[0]
    assert not sample_warnings(by_class, 20, "random") + sample_warnings(digits.test, 20, "first")
