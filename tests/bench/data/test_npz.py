import socket
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.io
import torch
from torchvision import datasets

from gccs_bench.data import arrays as arrays_module
from gccs_bench.data.loading import load_dataset
from gccs_bench.options.sections import FileFormat

PIXELS = np.random.default_rng(0).integers(0, 256, (12, 6, 5, 3), dtype=np.uint8)
LABELS = np.arange(12) % 3


def read(folder, x=PIXELS, y=LABELS, **changes):
    arrays = {"x_train": x[:9], "y_train": y[:9], "x_test": x[9:], "y_test": y[9:]} | changes
    np.savez(folder / "data.npz", **{k: v for k, v in arrays.items() if v is not None})
    return load_dataset(str(folder / "data.npz"))


def assert_holds(data, pixels=PIXELS):
    x, y = (
        torch.cat(parts) for parts in zip(data.train.tensors(), data.test.tensors(), strict=True)
    )
    assert torch.equal(x, torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)
    assert y.tolist() == LABELS.tolist()


@pytest.mark.parametrize(
    "x",
    [
        PIXELS,
        PIXELS / 255,
        (PIXELS / 255).astype(np.float16),
        PIXELS.astype(np.float32),
        PIXELS.astype(">i4"),
        PIXELS.astype(np.uint16) * 257,
        PIXELS.transpose(0, 3, 1, 2),
        np.asfortranarray(PIXELS),
    ],
)
def test_image_layouts(tmp_path, x):
    data = read(tmp_path, x)
    assert_holds(data)
    assert data.fingerprint == read(tmp_path).fingerprint


@pytest.mark.parametrize("x", [PIXELS[..., 0], PIXELS[..., :1], PIXELS[:, None, :, :, 0]])
def test_grey_layouts(tmp_path, x):
    assert_holds(read(tmp_path, x), PIXELS[..., :1])


@pytest.mark.parametrize(
    ("y", "names"),
    [
        (LABELS[:, None], "0 1 2"),
        (np.eye(3)[LABELS], "0 1 2"),
        (LABELS.astype(float), "0 1 2"),
        (LABELS + 1, "1 2 3"),
        (np.array(["2", "9", "10"])[LABELS], "2 9 10"),
        (np.array(["ant", "bee ", "cat"])[LABELS], "ant bee cat"),
        (np.array([b"ant", b"bee", "émeu".encode()])[LABELS], "ant bee émeu"),
    ],
)
def test_label_layouts(tmp_path, y, names):
    data = read(tmp_path, y=y)
    assert_holds(data)
    assert data.class_names == tuple(names.split())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_test": None}, "lacks y_test"),
        ({"x": PIXELS / 128 - 1}, "without normalising"),
        ({"x": PIXELS / 16}, "not clearly"),
        ({"x": PIXELS * np.nan}, "NaN"),
        ({"x_test": PIXELS[9:] / 255}, "x_test to 1"),
        ({"x": PIXELS[:, :3]}, "where the channels are"),
        ({"x": PIXELS.reshape(12, -1)}, "reshape"),
        ({"x_test": PIXELS[:0]}, "empty"),
        ({"y_train": LABELS[:8]}, "9 images for 8 labels"),
        ({"y": LABELS / 2}, "whole numbers"),
        ({"y": LABELS - 1}, "unlabelled"),
        ({"y": LABELS * 0}, "one class"),
        ({"y": np.ones((12, 3))}, "one-hot"),
        ({"y_test": LABELS[9:] + 1}, "that train lacks"),
        ({"y": LABELS.astype(object)}, "never unpickled"),
    ],
)
def test_ambiguous_or_wrong_arrays(tmp_path, change, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, **change)


@pytest.mark.parametrize(
    "keys",
    [
        ("train_images", "train_labels", "test_images", "test_labels"),  # MedMNIST's.
        ("X_train", "y_train", "X_test", "y_test"),
        ("trainX", "trainY", "valX", "valY"),
    ],
)
@pytest.mark.parametrize("in_one_file", [True, False])
def test_the_names_that_people_give_arrays(tmp_path, keys, in_one_file):
    arrays = dict(
        zip(keys, (PIXELS[:9], LABELS[:9, None], PIXELS[9:], LABELS[9:, None]), strict=True)
    )
    if in_one_file:
        np.savez(tmp_path / "data.npz", **arrays)
    else:
        for key, array in arrays.items():
            np.save(tmp_path / key, array)
    assert_holds(load_dataset(str(tmp_path / "data.npz" if in_one_file else tmp_path)))


def test_twelve_bits_in_sixteen_must_be_stated(tmp_path):
    x = PIXELS.astype(np.uint16) * 16
    with pytest.raises(ValueError, match="--bit-depth 12"):
        read(tmp_path, x)
    data = load_dataset(str(tmp_path / "data.npz"), choices=FileFormat(bit_depth=12))
    expected = torch.from_numpy(x[9:] / 4095).float().permute(0, 3, 1, 2)
    torch.testing.assert_close(data.test.tensors()[0], expected)


def test_truncated_and_oversized_files(tmp_path, monkeypatch):
    read(tmp_path)
    (cut := tmp_path / "cut.npz").write_bytes((tmp_path / "data.npz").read_bytes()[:-40])
    with pytest.raises(ValueError, match="truncated"):
        load_dataset(str(cut))
    monkeypatch.setattr(arrays_module, "MAX_ARRAY_BYTES", 100)
    with pytest.raises(ValueError, match="image folder"):
        read(tmp_path)


def test_one_changed_pixel_changes_the_fingerprint(tmp_path):
    changed = PIXELS.copy()
    changed[11, 0, 0, 0] ^= 1
    assert read(tmp_path, changed).fingerprint != read(tmp_path).fingerprint


def test_svhn_in_its_official_format(tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3, 10), dtype=np.uint8)
    for part in ("train", "test"):
        path = tmp_path / f"{part}_32x32.mat"
        scipy.io.savemat(path, {"X": pixels, "y": np.arange(1, 11, dtype=np.uint8)[:, None]})
        entry = ["", path.name, datasets.utils.calculate_md5(path)]
        monkeypatch.setitem(datasets.SVHN.split_list, part, entry)
    x, y = load_dataset("svhn", tmp_path).test.tensors()
    assert y.tolist() == [*range(1, 10), 0]
    assert torch.equal(x, torch.from_numpy(pixels).permute(3, 2, 0, 1) / 255)


def test_a_missing_data_set_with_no_network(tmp_path, monkeypatch):
    def offline(*_, **__):
        raise socket.gaierror("no network")

    monkeypatch.setattr(socket, "getaddrinfo", offline)
    with pytest.raises(ValueError, match=r"Cannot read mnist.*--data-dir"):
        load_dataset("mnist", tmp_path)


@pytest.mark.parametrize(
    ("name", "kind", "stored", "expected"),
    [
        ("mnist", "MNIST", torch.tensor(PIXELS[..., 0]), PIXELS[..., :1]),
        ("cifar10", "CIFAR10", PIXELS, PIXELS),
    ],
)
def test_torchvisions_other_layouts(monkeypatch, name, kind, stored, expected):
    source = SimpleNamespace(data=stored, targets=LABELS)
    monkeypatch.setattr(f"torchvision.datasets.{kind}", lambda *_, **__: source)
    x, y = load_dataset(name).test.tensors()
    assert torch.equal(x, torch.tensor(expected).permute(0, 3, 1, 2) / 255)
    assert y.tolist() == LABELS.tolist()
