"""The same picture saved again or resized, and distinct pictures that look alike."""

import json
from collections import Counter
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.fft import dctn
from sklearn.datasets import load_digits, load_sample_image

from gccs_bench.data import image_files
from gccs_bench.data.dataset import DataSplits, ImagesInMemory, Split, first_duplicates
from gccs_bench.data.duplicates import as_sketches, sketch
from gccs_bench.data.image_files import ImageFiles
from gccs_bench.data.image_record import ImageRecord, write_sketches
from gccs_bench.data.loading import load_dataset, without_trained_on

pytestmark = pytest.mark.usefixtures("in_tmp")

PHOTO = load_sample_image("china.jpg")
CROPS = [PHOTO[y : y + 48, x : x + 48] for y in range(180, 330, 50) for x in range(0, 500, 50)]
DIGITS = (load_digits().images * 255 / 16).round().astype(np.uint8)
FAINT = (100 + load_digits().images * 70 / 16).round().astype(np.uint8)
FLAT, DIM = np.full((32, 32, 3), 100, np.uint8), CROPS[3] // 2


def scaled(image, factor, how=Image.Resampling.BICUBIC):
    return image.resize((round(factor * image.width), round(factor * image.height)), how)


def doubled(image):
    return scaled(image, 2, Image.Resampling.BILINEAR)


CHANGES = {
    "jpeg": {"suffix": "jpg", "quality": 75},
    "webp": {"suffix": "webp", "quality": 80},
    "halved": {"change": lambda image: scaled(image, 0.5, Image.Resampling.LANCZOS)},
    "doubled": {"change": doubled},
    "squashed": {"change": lambda image: image.resize((40, 56)), "suffix": "jpg", "quality": 90},
}


def arrays(images, labels=None):
    pixels = torch.from_numpy(np.stack([np.atleast_3d(one) for one in images]))
    labels = torch.zeros(len(pixels)) if labels is None else torch.as_tensor(labels)
    return Split.whole(ImagesInMemory(pixels.permute(0, 3, 1, 2)), labels)


def files(images, labels=None, suffix="png", change=lambda image: image, **options):
    folder = Path(mkdtemp(dir="."))
    paths = [folder / f"{number}.{suffix}" for number in range(len(images))]
    for pixels, path in zip(images, paths, strict=True):
        change(Image.fromarray(pixels)).save(path, **options)
    labels = torch.zeros(len(paths)) if labels is None else torch.as_tensor(labels)
    return Split.whole(ImageFiles(paths), labels)


def recognised(train, test, names=("a", "b")):
    """As a model that was trained on `train` would, with its sketch file at hand."""
    write_sketches(Path("model"), DataSplits("", train, train[:0], ("a", "b")), train)
    record = ImageRecord.read(ImageRecord.of(train).stored(), Path("model"))
    return record.has_seen(test, DataSplits("", test[:0], test, names)).tolist()


def are_all_distinct(split):
    return first_duplicates(split).tolist() == list(range(len(split)))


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


@pytest.mark.parametrize("how", CHANGES.values(), ids=CHANGES)
def test_each_copy_is_matched_with_its_own_original(how):
    copies = files(CROPS, **how)
    assert first_duplicates(arrays(CROPS), copies).tolist() == [*range(30)] * 2
    assert recognised(arrays(CROPS[:20]), copies) == [True] * 20 + [False] * 10


@pytest.mark.parametrize("factor", [0.2, 0.37, 0.5])
def test_a_large_photograph_and_its_thumbnail(factor):
    large = np.asarray(scaled(Image.fromarray(PHOTO), 1.6))
    small = files([large], suffix="jpg", change=lambda image: scaled(image, factor), quality=85)
    assert small.has_duplicate_in(arrays([large])).all()


def test_tiny_digits_saved_as_jpeg():
    copies = files(DIGITS[:200], suffix="jpg", quality=90)
    assert first_duplicates(arrays(DIGITS), copies).tolist() == [*range(1797), *range(200)]


def test_the_hash_is_the_usual_phash():
    for pixels in CROPS:
        small = Image.fromarray(pixels).resize((32, 32), Image.Resampling.BILINEAR).convert("L")
        lowest = dctn(np.asarray(small, float))[:8, :8]
        bits = np.unpackbits(as_sketches([sketch(pixels)])["phash"])
        assert bits.tolist() == (lowest > np.median(lowest)).ravel().tolist()


ALIKE = {
    "flat": [FLAT + at for at in range(8)],
    "brightness": [DIM + at for at in range(8)],
    "colour": [DIM + np.array([0, 0, 4 * at], np.uint8) for at in range(8)],
    "a dot": [patched(FLAT, at, 1, 130) for at in range(8)],
    "one level": [patched(DIM, at, 1, DIM[at, at] + 1) for at in range(8)],
    "a patch's shade": [patched(FLAT, 8, 4, 200 + 6 * at) for at in range(8)],
    "faint digits": FAINT[:300],
}
LOSSLESS = {
    "arrays": arrays,
    "png": files,
    "webp": lambda images: files(images, suffix="webp", lossless=True),
}


@pytest.mark.parametrize("stored", LOSSLESS.values(), ids=LOSSLESS)
@pytest.mark.parametrize("images", ALIKE.values(), ids=ALIKE)
def test_unequal_lossless_images_of_one_size_stay_apart(images, stored):
    split = stored(images)
    assert are_all_distinct(split) and not any(recognised(split[:1], split[1:]))


def test_images_that_differ_only_past_the_eighth_bit_stay_apart():
    levels = [0, 1, 2, 0]
    deep = [DIM[..., 0].astype(np.uint16) * 514 + level for level in levels]
    floats = arrays([image / np.float32(65535) for image in deep])
    assert first_duplicates(files(deep)).tolist() == first_duplicates(floats).tolist() == levels


def test_a_jpeg_does_not_join_two_lossless_images():
    both = arrays(ALIKE["one level"][:2])
    firsts = first_duplicates(both, files([DIM], suffix="jpg", quality=95)).tolist()
    assert firsts[:2] == [0, 1] and firsts[2] < 2


JPEGS = {
    "a patch": [patched(PHOTO[:224, :224], 20 * at, 4, 0) for at in range(8)],
    "a stain": [DIM + patched(0 * DIM, 6 * at, 8, [40, 0, 0]) for at in range(6)],
    "faint digits": FAINT[:300],
    "a crowd": [
        DIM + np.random.default_rng(at).integers(4, size=DIM.shape, dtype=np.uint8)
        for at in range(40)
    ],
}


@pytest.mark.parametrize("images", JPEGS.values(), ids=JPEGS)
def test_distinct_jpegs_of_one_class_stay_apart(images):
    assert are_all_distinct(files(images, suffix="jpg", quality=95))


def test_images_with_different_labels_are_never_duplicates():
    scratched = [patched(crop, 9, 2, crop[9:11, 9:11].clip(5) - 5) for crop in CROPS]
    good, bad = (files(one, suffix="jpg", quality=90) for one in (CROPS, scratched))
    assert bad.has_duplicate_in(good).all() and all(recognised(good, bad))
    bad = Split.whole(bad.images, torch.ones(30))
    assert not bad.has_duplicate_in(good).any() and not any(recognised(good, bad))
    assert are_all_distinct(arrays([DIM, DIM], [0, 1]))
    # Under another scheme of labels, a label says nothing.
    assert all(recognised(good, bad, names=("cat", "dog")))


@pytest.mark.parametrize(("names", "left"), [("ab", 30), ("xy", 10)])
def test_trained_on_compares_labels_only_if_it_has_the_same_classes(in_tmp, names, left):
    write(in_tmp / "data", range(30))
    write(in_tmp / "old", range(20), "jpg")
    Path("seen").mkdir()
    for old, new in zip("ba", names, strict=True):
        Path("old", old).rename(Path("seen", new))
    data = without_trained_on(load_dataset("data", purpose="audit"), "seen", Path())
    assert len(data.test) == left


def test_sketches_that_cannot_tell_the_images_apart_are_not_written():
    shades = arrays(ALIKE["a patch's shade"])
    write_sketches(Path("model"), DataSplits("", shades, shades[:0], ("a",)), shades)
    assert not Path("model.sketches").exists()


def test_a_record_knows_a_copy_whose_original_was_left_out_as_a_duplicate(in_tmp):
    write(in_tmp, range(30))
    write(in_tmp, range(30), "jpg")
    data = load_dataset(str(in_tmp), purpose="audit")
    assert {data.test.images.paths[at].suffix for at in data.test.positions} == {".jpg"}
    is_seen = ImageRecord.of(arrays(CROPS[:20])).has_seen(data.test, data)
    assert sorted(pictures(data.test[~is_seen])) == list(range(20, 30))


def test_duplicates_stay_on_one_side_of_every_split_and_count_once(tmp_path):
    write(tmp_path, range(30))
    write(tmp_path, range(30), "jpg")
    write(tmp_path, range(0, 30, 3), "webp", doubled)
    data = load_dataset(str(tmp_path))
    test = pictures(data.test)
    assert len(test) == len(set(test)) == 6 and "counts once" in data.notes[-1]
    assert set(pictures(data.train)) == set(range(30)) - set(test)
    for fold in range(3):
        rest, held = data.train.hold_out(0.25, fold)
        assert not set(pictures(rest)) & set(pictures(held))


@pytest.mark.parametrize("purpose", ["training", "hardening", "audit"])
def test_duplicates_of_training_images_leave_a_stated_test_split(tmp_path, purpose):
    write(tmp_path / "train", range(20))
    write(tmp_path / "test", range(15, 30), "jpg", doubled)
    data = load_dataset(str(tmp_path), purpose=purpose)
    assert sorted(pictures(data.test)) == list(range(20, 30))


def test_the_search_decodes_no_distinct_image_again(in_tmp, monkeypatch):
    decoded, decode = [], image_files.decode
    monkeypatch.setattr(
        image_files, "decode", lambda *given: decoded.append(given) or decode(*given)
    )
    write(in_tmp / "data", range(30), "jpg")
    data = load_dataset("data", purpose="hardening")
    data.train.hold_out(0.25)
    write_sketches(Path("model"), data, data.train)
    assert list(Counter(path for path, _ in decoded).values()) == [1] * 30
    assert len(json.loads(Path("model.sketches").read_text())["images"]) == 24


def test_data_with_no_duplicates_keeps_the_fingerprint_of_earlier_releases(tmp_path, digits):
    np.savez(tmp_path / "data.npz", x=DIGITS, y=load_digits().target)
    assert load_dataset(str(tmp_path / "data.npz")).fingerprint == "50d85ca966f515fc"
    assert digits.fingerprint == "6d6d922763207571"


def test_built_in_data_is_compared_exactly():
    original, copy = arrays(CROPS[:1]), files(CROPS[:1], suffix="jpg")
    built_in = [Split.whole(one.images, one.labels, is_built_in=True) for one in (original, copy)]
    assert first_duplicates(original, copy).tolist() == [0, 0]
    assert first_duplicates(*built_in).tolist() == [0, 1]
    assert [recognised(original, one) for one in built_in] == [[True], [False]]


@pytest.mark.parametrize("text", ["AAAA", "eJxLBAAAYgBi", ""])
def test_damaged_sketches_in_an_older_checkpoint_are_refused(text):
    with pytest.raises(ValueError, match="damaged"):
        ImageRecord.read({"images": "", "sketches": text}, None)
