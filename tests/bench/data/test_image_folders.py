import numpy as np
import pytest
import torch
from PIL import Image

from gccs_bench.data import _listing, load_dataset

COLOUR = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]


def put(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(COLOUR)).save(path, **options)


@pytest.fixture
def root(tmp_path):
    for name in ("cat/a", "cat/b", "dog/a", "dog/b"):
        put(tmp_path / "train" / f"{name}.png")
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
    assert torch.equal(x, pixels[None] / 255)
    assert y.tolist() == [1]


def test_stray_files_change_nothing(root):
    put(root / "test/dog/a.png")
    clean = load_dataset(str(root)).fingerprint
    for name in (".DS_Store", "README.md", "train/cat/Thumbs.db", "train/cat/._a.png"):
        (root / name).write_text("stray")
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


def test_images_stay_on_disk(root):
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
    monkeypatch.setattr(_listing, "MAX_IMAGES", 3)
    with pytest.raises(ValueError, match="limit of 3"):
        load_dataset(str(root))
