"""Oversized input is refused by a process that could not have allocated it."""

import json
import os
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from safetensors import safe_open

import gccs_plugin
from linear import X, Y
from processes import python
from support import ROOT, save_images

UNDER_A_CAP = """
import contextlib, io, json, resource, sys
import timm, torchvision
from gccs_bench.cli import main
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**29, resource.RLIM_INFINITY))
answers = []
for arguments in json.loads(sys.argv[1]):
    with contextlib.redirect_stderr(io.StringIO()) as text:
        try:
            status = main([*arguments.split(), "--device=cpu"])
        except SystemExit as stop:
            status = stop.code
    answers.append([status, text.getvalue().splitlines()[-1]])
print(json.dumps(answers))
"""


def png_that_claims(path, width, height):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    save_images(path.parent.parent, X, Y)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"") + chunk(b"IEND", b""))


def npz_that_claims(path, shape):
    np.savez(path, y_test=Y)
    with zipfile.ZipFile(path, "a") as archive, archive.open("x_test.npy", "w") as entry:
        header = {"descr": "|u1", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(entry, header)


def checkpoint_with(source, name, change):
    with safe_open(source, "pt") as file:
        config = json.loads(file.metadata()["gccs_plugin"])
    change(config)
    metadata = {"gccs_plugin": json.dumps(config)}
    safetensors.torch.save_file(safetensors.torch.load_file(source), name, metadata)
    return f"audit {name} --dataset digits"


@pytest.mark.slow
def test_oversized_input(in_tmp):
    png_that_claims(Path("large/3/a.png"), 12_000, 12_000)
    png_that_claims(Path("thin/3/a.png"), 1, 1_000_000)
    npz_that_claims("huge.npz", (10**9, 32, 32))
    npz_that_claims("hollow.npz", (10**6, 32, 32))
    np.savez("classes.npz", x_test=np.ones((100_001, 2, 2), "u1"), y_test=np.arange(100_001))
    save_images("small", X, Y)
    save_images("deep", X, Y)
    Path("deep/3", *"abcdefghijklmnopq").mkdir(parents=True)
    save_images("piped", X, Y)
    os.mkfifo("piped/3/a.png")
    head = {"1.weight": torch.ones(1).expand(10**9, 64), "1.bias": torch.ones(1).expand(10**9)}
    torch.save(head, "classes.pth")
    with zipfile.ZipFile("bomb.pth", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("archive/data.pkl", bytes(2**28 + 1))
    gccs_plugin.save(gccs_plugin.wrap(timm.create_model("test_vit", img_size=16), 10), "stock")
    ours = ROOT / "tests/data/format-1-baseline.safetensors"

    def arguments(**changes):
        return lambda config: config["recipe"]["arguments"].update(changes)

    cases = {
        "table --dataset large --image-size 8": "80,000,000 pixels",
        "audit m:f --dataset large": "80,000,000 pixels",
        "audit m:f --dataset thin": "200 to 1",
        "audit m:f --dataset huge.npz": "the limit is 4",
        "audit m:f --dataset hollow.npz": "header claims",
        "audit m:f --dataset classes.npz": "100,000",
        "audit m:f --dataset deep": "16 nested",
        "audit m:f --dataset piped": "a pipe",
        "audit classes.pth --model small --dataset digits": "do not fit",
        "audit classes.pth --model tests.linear:build --dataset digits": "100,000",
        "audit bomb.pth --model small --dataset digits": "unpacks to",
        checkpoint_with("stock", "a", arguments(img_size=[10**5] * 2)): "limit",
        checkpoint_with("stock", "b", arguments(in_chans=10**8)): "limit",
        checkpoint_with("stock", "c", arguments(num_classes=10**9)): "limit",
        checkpoint_with(
            "stock", "d", lambda c: c["recipe"].update(name="vit_gigantic_patch14_224")
        ): "limit",
        checkpoint_with("stock", "e", lambda c: c.update(input_shape=[3, 10**5, 10**5])): "limit",
        checkpoint_with("stock", "f", lambda c: c["simplex"].update(num_classes=10**9)): "no head",
        checkpoint_with(
            "stock", "g", lambda c: c["surgery"].update(feature_width=10**9)
        ): "no head",
        checkpoint_with(
            ours, "h", lambda c: c["training"].update(input_shape=[1, 2048, 2048])
        ): "limit",
        "audit m:f --dataset small --image-size 100000": "at most 2048",
        "table --seeds 10000000000": "limit",
        "table --epochs 10000000000": "limit",
        "table --steps 10000000000": "limit",
        "table --eps 1e999999999": "not a number",
    }
    Path("tests").symlink_to(ROOT / "tests")
    answers = json.loads(python("-c", UNDER_A_CAP, json.dumps(list(cases))))
    for (command, message), (status, last_line) in zip(cases.items(), answers, strict=True):
        assert status == 2 and message in last_line, (command, last_line)
