"""The same picture saved again or resized, and distinct pictures that look alike."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits, load_sample_image

from gccs_bench.data import ImageRecord, ImagesInMemory, Split, first_twins, load_dataset

PHOTO = load_sample_image("china.jpg")
CROPS = [PHOTO[y : y + 48, x : x + 48] for y in range(180, 330, 50) for x in range(0, 500, 50)]
DIGITS = (load_digits().images * 255 / 16).round().astype(np.uint8)
FLAT, DIM = np.full((32, 32, 3), 100, np.uint8), CROPS[3] // 2


def saved(image, kind, quality):
    image.save(file := io.BytesIO(), kind, quality=quality)
    return Image.open(file)


def scaled(image, factor, how=Image.Resampling.BICUBIC):
    return image.resize((round(factor * image.width), round(factor * image.height)), how)


CHANGES = {
    "jpeg": lambda image: saved(image, "JPEG", 75),
    "webp": lambda image: saved(image, "WEBP", 80),
    "halved": lambda image: scaled(image, 0.5, Image.Resampling.LANCZOS),
    "doubled": lambda image: scaled(image, 2, Image.Resampling.BILINEAR),
    "squashed": lambda image: saved(image.resize((40, 56)), "JPEG", 90),
}


def split_of(images):
    pixels = torch.from_numpy(np.stack([np.atleast_3d(one) for one in images]))
    return Split.whole(ImagesInMemory(pixels.permute(0, 3, 1, 2)), torch.zeros(len(pixels)))


def changed(images, change):
    return split_of([np.asarray(change(Image.fromarray(one))) for one in images])


def patched(image, at, side, value):
    image = image.copy()
    image[at : at + side, at : at + side] = value
    return image


def write(folder, numbers, suffix="png", change=lambda image: image):
    """A file's name is that of its picture."""
    for at in numbers:
        (place := folder / "ab"[at % 2]).mkdir(parents=True, exist_ok=True)
        change(Image.fromarray(CROPS[at])).save(place / f"{at}.{suffix}")


def pictures(split):
    return [int(split.images.paths[at].stem) for at in split.positions.tolist()]


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_each_copy_is_matched_with_its_own_original(change):
    copies = changed(CROPS, change)
    assert first_twins(split_of(CROPS), copies).tolist() == [*range(30)] * 2
    record = ImageRecord.read(ImageRecord.of(split_of(CROPS[:20])).stored())
    assert record.recognises(copies).tolist() == [True] * 20 + [False] * 10


@pytest.mark.parametrize("factor", [0.2, 0.37, 0.5])
def test_a_large_photograph_and_its_thumbnail(factor):
    large = np.asarray(scaled(Image.fromarray(PHOTO), 1.6))
    small = changed([large], lambda image: saved(scaled(image, factor), "JPEG", 85))
    assert small.has_twin_in(split_of([large])).all()


def test_tiny_digits_saved_as_jpeg():
    copies = changed(DIGITS[:200], lambda image: saved(image, "JPEG", 90))
    assert first_twins(split_of(DIGITS), copies).tolist() == [*range(1797), *range(200)]


ALIKE = {
    "flat": [FLAT + at for at in range(8)],
    "brightness": [DIM + at for at in range(8)],
    "colour": [DIM + np.array([0, 0, 4 * at], np.uint8) for at in range(8)],
    "a dot": [patched(FLAT, at, 1, 130) for at in range(8)],
    "a patch's shade": [patched(FLAT, 8, 4, 110 + 20 * at) for at in range(8)],
    "a patch on a photograph": [patched(PHOTO[:224, :224], 20 * at, 4, 0) for at in range(8)],
    "a crowd": [
        DIM + np.random.default_rng(at).integers(4, size=DIM.shape, dtype=np.uint8)
        for at in range(40)
    ],
}


@pytest.mark.parametrize("images", ALIKE.values(), ids=ALIKE)
def test_distinct_images_stay_apart(images):
    split = split_of(images)
    assert first_twins(split).tolist() == list(range(len(images)))
    assert not ImageRecord.of(split[::2]).recognises(split[1::2]).any()


def test_pixels_tell_apart_what_sketches_cannot():
    shades = split_of([patched(FLAT, 8, 4, 200 + 6 * at) for at in range(8)])
    assert first_twins(shades).tolist() == list(range(8))
    assert ImageRecord.of(shades).sketches is None


def test_twins_stay_on_one_side_of_every_split_and_count_once(tmp_path):
    write(tmp_path, range(30))
    write(tmp_path, range(30), "jpg")
    write(tmp_path, range(0, 30, 3), "webp", CHANGES["doubled"])
    data = load_dataset(str(tmp_path))
    test = pictures(data.test)
    assert len(test) == len(set(test)) == 6 and "counts once" in data.notes[-1]
    assert set(pictures(data.train)) == set(range(30)) - set(test)
    for fold in range(3):
        rest, held = data.train.hold_out(0.25, fold)
        assert not set(pictures(rest)) & set(pictures(held))


@pytest.mark.parametrize("purpose", ["training", "hardening", "audit"])
def test_twins_of_training_images_leave_a_stated_test_split(tmp_path, purpose):
    write(tmp_path / "train", range(20))
    write(tmp_path / "test", range(15, 30), "jpg", CHANGES["doubled"])
    data = load_dataset(str(tmp_path), purpose=purpose)
    assert sorted(pictures(data.test)) == list(range(20, 30))


def test_data_with_no_twins_keeps_the_fingerprint_of_earlier_releases(tmp_path, digits):
    np.savez(tmp_path / "data.npz", x=DIGITS, y=load_digits().target)
    assert load_dataset(str(tmp_path / "data.npz")).fingerprint == "50d85ca966f515fc"
    assert digits.fingerprint == "6d6d922763207571"


def test_built_in_data_is_compared_exactly():
    both = split_of([CROPS[0], np.asarray(CHANGES["jpeg"](Image.fromarray(CROPS[0])))])
    built_in = Split.whole(both.images, both.labels, is_built_in=True)
    assert (first_twins(both).tolist(), first_twins(built_in[:2]).tolist()) == ([0, 0], [0, 1])
    assert ImageRecord.of(both[:1]).recognises(built_in).tolist() == [True, False]
    assert ImageRecord.of(built_in).stored().keys() == {"images"}


@pytest.mark.parametrize("text", ["AAAA", "eJxLBAAAYgBi", ""])
def test_damaged_sketches_are_refused(text):
    with pytest.raises(ValueError, match="damaged"):
        ImageRecord.read({"images": "", "sketches": text})
