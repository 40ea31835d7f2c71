"""`gccs audit` shares its images among the processes of torchrun."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import gccs_bench
import linear
from gccs_bench.auditing.images import chunk_size
from gccs_bench.cli import main
from processes import two_ranks
from support import ROOT

# The model notes each process that takes a gradient, and can kill the second one.
MODEL = """
import os, time
from pathlib import Path
import linear

def load():
    def watch(module, inputs):
        rank = os.environ.get("RANK", "alone")
        if inputs[0].requires_grad and len(inputs[0]) > 16:
            with Path(f"{rank}.steps").open("a") as file:
                file.write(".")
            if rank == "1" and Path("kill").exists():
                # It waits for the first process's result, the only piece with this key.
                pieces = lambda: Path("out").rglob("*.safetensors")
                while not any(b'"sizes"' in piece.read_bytes() for piece in pieces()):
                    time.sleep(0.05)
                os._exit(9)
    model = linear.trained()
    model.register_forward_pre_hook(watch)
    return model

def noisy():
    model = load()
    model.register_forward_hook(lambda module, inputs, z: z + z.new_empty(z.shape).normal_(0, 0.2))
    return model
"""
COMMAND = ["audit", "watched:load", "--dataset=data.npz", "--effort=quick"]


@pytest.fixture(autouse=True)
def files(in_tmp):
    np.savez("data.npz", x_test=linear.X, y_test=linear.Y)
    shutil.copy(ROOT / "tests/linear.py", in_tmp)
    Path("watched.py").write_text(MODEL)


def steps():
    return {path.stem: len(path.read_text()) for path in Path().glob("*.steps")}


def test_two_processes_write_the_one_exact_result():
    statuses, printed = two_ranks("gccs_bench", *COMMAND, "--out=two")
    assert statuses == [0, 0], printed
    assert steps().keys() == {"0", "1"}
    assert "robust accuracy" in printed[0] and "accuracy" not in printed[1]
    assert main([*COMMAND, "--out=one"]) == 0
    assert {path.name for path in Path("two").iterdir()} == {p.name for p in Path("one").iterdir()}
    (two,), (one,) = map(gccs_bench.load_audit, ("two", "one"))
    assert torch.equal(two.survived, linear.survivors(eps=8 / 255))
    assert gccs_bench.compare(two, one).difference == 0
    assert torch.equal(linear.trained()(two.adversarial).argmax(1) == linear.Y, two.survived)
    found = [json.loads(Path(out, "audit.json").read_text()) for out in ("two", "one")]
    assert found[0]["distances"]["distances"] == pytest.approx(
        found[1]["distances"]["distances"], rel=0.01
    )


@pytest.mark.slow
def test_one_process_finishes_what_two_began():
    Path("kill").touch()
    command = [*COMMAND, "--eps=0.1", "--out=out"]
    statuses, printed = two_ranks("gccs_bench", *command, "--timeout=10")
    assert statuses == [2, 9], printed
    assert not Path("out/audit.json").exists()
    assert main(command) == 0
    resumed = steps()["alone"]
    assert torch.equal(gccs_bench.load_audit("out")[0].survived, linear.survivors())
    # Half of the images were finished, so this is the work of one of the two processes.
    assert resumed < 1.5 * steps()["0"] and not Path("out/work").exists()


def test_a_random_models_chunks_are_collected_and_not_attacked_again():
    flags = [*COMMAND[2:], "--eps=0.1", "--out=out"]
    statuses, printed = two_ranks("gccs_bench", "audit", "watched:noisy", *flags)
    assert statuses == [0, 0], printed
    (report,) = gccs_bench.load_audit("out")
    assert report.robust == pytest.approx(int(linear.survivors().sum()) / 50, abs=0.08)
    assert len(report.chances[1]) == 50 and steps()["0"] < 1.5 * steps()["1"]


def test_several_models_and_autoattack_are_shared_too():
    flags = ["--eps=0.5", "--attacks=autoattack", "--out=out", "--attack-images=20"]
    statuses, printed = two_ranks("gccs_bench", "audit", "linear:trained", *COMMAND[1:], *flags)
    assert statuses == [0, 0], printed
    for folder in json.loads(Path("out/comparison.json").read_text())["folders"]:
        (report,) = gccs_bench.load_audit(Path("out", folder))
        assert report.survived_autoattack.tolist() == report.survived.tolist() == [False] * 20


def test_the_gate_fails_in_the_main_process_alone_and_needs_no_folder(in_tmp):
    command = [*COMMAND, "--eps=0.1", "--min-robust=0.99"]
    statuses, printed = two_ranks("gccs_bench", *command, XDG_CACHE_HOME=str(in_tmp))
    assert statuses == [1, 0] and f"{linear.survivors().double().mean():.1%}" in printed[0]
    assert not list(in_tmp.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("images", "side", "processes", "expected"),
    [
        (1000, 32, 1, 1000),
        (1000, 32, 2, 500),
        (1001, 32, 1, 501),
        (5000, 224, 8, 209),
        (20, 8, 4, 10),
    ],
)
def test_chunks_are_equal_shares_within_memory(images, side, processes, expected):
    assert chunk_size(images, 3 * side**2, processes) == expected
