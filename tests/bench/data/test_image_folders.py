import struct

import numpy as np
import pytest
import torch
from PIL import Image

from gccs_bench.data import listing
from gccs_bench.data.loading import load_dataset
from gccs_bench.options.sections import FileFormat

COLOUR = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]


def put(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(COLOUR)).save(path, **options)


@pytest.fixture
def root(tmp_path):
    for number, name in enumerate(("cat/a", "cat/b", "dog/a", "dog/b"), 1):
        put(tmp_path / "train" / f"{name}.png", Image.fromarray(COLOUR ^ number))
    (tmp_path / "test" / "dog").mkdir(parents=True)
    return tmp_path


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6  # Orientation: turn a quarter clockwise to view.
    return Image.fromarray(np.rot90(COLOUR).copy()), {"exif": exif}


@pytest.mark.parametrize(
    ("name", "image", "options", "expected"),
    [
        ("a.PNG", Image.fromarray(COLOUR), {}, COLOUR),
        ("deeper/a.bmp", Image.fromarray(COLOUR), {}, COLOUR),
        ("a.png", Image.fromarray(COLOUR).convert("RGBA"), {}, COLOUR),
        ("a.png", *rotated(), COLOUR),
        ("a.tif", Image.fromarray(COLOUR).convert("CMYK"), {}, COLOUR),
        ("a.png", Image.fromarray(GREY).convert("P"), {}, GREY),
        ("a.png", Image.fromarray(GREY.astype(np.uint16) * 257), {}, GREY),
        ("a.tif", Image.fromarray(GREY.astype(">u2") * 257), {}, GREY),
        ("a.png", Image.new("RGB", (40, 17), (9, 9, 9)), {}, np.full((6, 8), 9)),
        ("a.png", Image.new("RGBA", (8, 6)), {}, np.full((6, 8), 255)),
    ],
)
def test_images_as_people_save_them(root, name, image, options, expected):
    put(root / "test" / "dog" / name, image, **options)
    x, y = load_dataset(str(root)).test.tensors()
    pixels = torch.from_numpy(np.atleast_3d(expected).copy()).permute(2, 0, 1).expand(3, -1, -1)
    torch.testing.assert_close(x, pixels[None] / 255, rtol=0, atol=1e-7)
    assert y.tolist() == [1]


def test_stray_files_change_nothing(root):
    put(root / "test/dog/a.png")
    clean = load_dataset(str(root)).fingerprint
    for name in (".DS_Store", "README.md", "train/cat/Thumbs.db", "train/cat/._a.png"):
        (root / name).write_text("stray")
    for name in ("IMG_1.AAE", "IMG_1.MOV", "Icon\r", "a.png:Zone.Identifier", "Picasa.ini"):
        (root / "test/dog" / name).write_text("stray")
    put(root / "train/cat/@eaDir/thumbnail.png")
    put(root / "train/.ipynb_checkpoints/a.png")
    put(root / "__MACOSX/a.png")
    assert load_dataset(str(root)).fingerprint == clean


def test_without_a_split_a_fifth_of_each_class_is_held_out(tmp_path):
    for number in range(20):
        put(
            tmp_path / ("bus", "train")[number % 2] / f"{number}.png",
            Image.new("L", (9, 9), number),
        )
    data = load_dataset(str(tmp_path), image_size=(4, 4))
    assert (data.class_names, data.shape) == (("bus", "train"), (1, 4, 4))
    (x_train, _), (x, y) = data.train.tensors(), data.test.tensors()
    assert y.tolist() == ((255 * x[:, 0, 0, 0]).round() % 2).tolist() == [0, 0, 1, 1]
    assert len(torch.cat([x_train, x]).unique()) == 20


def test_images_that_the_cache_has_no_room_for_stay_on_disk(root, monkeypatch):
    monkeypatch.setattr("gccs_bench.data.image_files.MOST_CACHED_BYTES", 0)
    put(path := root / "test/dog/a.png")
    data = load_dataset(str(root))
    put(path, Image.new("RGB", (8, 6)))
    assert data.test.tensors()[0].max() == 0


def test_a_broken_image_is_named(root):
    (root / "test/dog/cut.png").write_bytes((root / "train/cat/a.png").read_bytes()[:80])
    with pytest.raises(ValueError, match=r"cut\.png"):
        load_dataset(str(root))


@pytest.mark.parametrize(
    ("name", "image", "message"),
    [
        ("test/fox/a.png", None, "'fox' that train lacks"),
        ("train/loose.png", None, "no class folder"),
        ("extra/a.png", None, "splits from classes"),
        ("train/cat/big.png", Image.new("L", (600, 6)), "--image-size"),
        ("train/cat/float.tif", Image.new("F", (8, 6)), "no fixed range"),
    ],
)
def test_ambiguous_folders(root, name, image, message):
    put(root / "test/dog/a.png")
    put(root / name, image)
    with pytest.raises(ValueError, match=message):
        load_dataset(str(root))


def test_empty_classes_and_too_many_images(root, monkeypatch):
    with pytest.raises(ValueError, match="has no images"):
        load_dataset(str(root))
    monkeypatch.setattr(listing, "MAX_IMAGES", 3)
    with pytest.raises(ValueError, match="limit of 3"):
        load_dataset(str(root))


def read(root, **choices):
    data = load_dataset(str(root), choices=FileFormat(**choices))
    return data.test.tensors()[0], " ".join(data.notes)


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_sixteen_bits_lose_none(root, suffix):
    values = np.random.default_rng(0).integers(0, 2**16, (6, 8), dtype=np.uint16)
    written = values.astype(np.int32) if suffix == "pgm" else values  # As any Pillow takes them.
    put(root / f"test/dog/a.{suffix}", Image.fromarray(written))
    x, notes = read(root)
    assert np.array_equal((x[0, 0].numpy() * 65535).round(), values) and "0–65535" in notes


@pytest.mark.parametrize("bits", [10, 12, 14])
def test_fewer_bits_in_a_16_bit_file_must_be_stated(root, bits):
    values = np.random.default_rng(0).integers(0, 2**bits, (6, 8), dtype=np.uint16)
    put(root / "test/dog/a.png", Image.fromarray(values))
    with pytest.raises(ValueError, match=f"--bit-depth {bits}"):
        read(root)
    assert np.array_equal((read(root, bit_depth=bits)[0][0, 0] * (2**bits - 1)).round(), values)
    with pytest.raises(ValueError, match="cannot hold"):
        read(root, bit_depth=bits - 1)


def test_a_tiffs_fourth_band_may_be_data(root):
    put(root / "test/dog/a.tif", Image.fromarray(np.dstack([COLOUR, GREY])))
    with pytest.raises(ValueError, match="near infrared"):
        read(root)
    colour, opacity = COLOUR.transpose(2, 0, 1) / 255, GREY / 255
    for alpha, expected in (("drop", colour), ("white", colour * opacity + 1 - opacity)):
        x, notes = read(root, alpha=alpha)
        assert x[0].numpy() == pytest.approx(expected, abs=1 / 255) and "fourth" in notes


@pytest.mark.parametrize("tag", [(282, 2, 3, b"72\0\0"), (296, 7, 1, b"\2\0\0\0")])
def test_a_mistyped_exif_tag_does_not_stop_a_photograph_from_being_turned(root, tag):
    entries = b"".join(struct.pack("<HHI4s", *one) for one in ((274, 3, 1, b"\6\0\0\0"), tag))
    exif = b"Exif\0\0II*\0\x08\0\0\0\2\0" + entries + bytes(4)
    put(path := root / "test/dog/a.jpg", rotated()[0], exif=exif)
    with Image.open(path) as image:
        upright = np.rot90(np.asarray(image), -1).transpose(2, 0, 1)
    assert np.array_equal((read(root)[0][0] * 255).round(), upright)


def test_splits_that_were_unpacked_into_folders_of_their_own(tmp_path):
    """Kaggle's Intel scenes: each split is inside a folder of its own name."""
    for number in range(8):
        split, name = ("seg_train", "seg_test")[number // 4], ("sea", "street")[number % 2]
        put(tmp_path / split / split / name / f"{number}.png", Image.fromarray(COLOUR ^ number))
    put(tmp_path / "seg_pred/seg_pred/1.png")
    data = load_dataset(str(tmp_path))
    assert (data.class_names, len(data.train), len(data.test)) == (("sea", "street"), 4, 4)


@pytest.mark.parametrize("tops", [("a", "b"), ("fold1", "fold2"), ("train", "extra")])
def test_splits_are_never_read_as_classes(tmp_path, tops):
    for number in range(8):
        folder = tmp_path / tops[number // 4] / ("cat", "dog")[number % 2]
        put(folder / f"{number}.png", Image.fromarray(COLOUR ^ number))
    with pytest.raises(ValueError, match="splits from classes"):
        load_dataset(str(tmp_path))


def test_copies_stay_on_one_side_of_our_own_split(tmp_path):
    for number in range(60):
        image = Image.fromarray(COLOUR ^ number // 3)
        put(tmp_path / "ab"[number // 30] / f"{number}.{('png', 'bmp', 'tif')[number % 3]}", image)
    data = load_dataset(str(tmp_path))
    train, test = (
        {x.numpy().tobytes() for x in one.tensors()[0]} for one in (data.train, data.test)
    )
    assert (len(train), len(test)) == (16, 4) and not train & test


def test_test_images_that_are_copies_of_training_images_are_left_out(root):
    put(root / "test/dog/copy.bmp", Image.open(root / "train/dog/a.png"))
    with pytest.raises(ValueError, match="Every test image"):
        read(root)
    put(root / "test/dog/a.png")
    x, notes = read(root)
    assert len(x) == 1 and "Left out 1 test images" in notes
