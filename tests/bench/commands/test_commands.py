import os
import re
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import torch

import gccs_bench
import gccs_plugin
from gccs_bench.cli import main
from gccs_bench.defenses.parts import PARTS
from gccs_bench.options.presets import PRESETS
from gccs_bench.tables.attacks import ATTACKS
from gccs_plugin.adversarial.norms import NORMS
from processes import python
from support import ROOT

pytestmark = pytest.mark.usefixtures("in_tmp", "short_search")


def save_named_digits(digits, names, path="named.npz"):
    (x, y), (x_test, y_test) = digits.train.tensors(), digits.test.tensors()
    labels = np.array(list(names))
    np.savez(path, x_train=x, y_train=labels[y], x_test=x_test, y_test=labels[y_test])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("table --eps 8", "8/255"),
        ("table --eps 8/0", "not a number"),
        ("table --seeds 0", "counts the seeds"),
        ("table --defenses gcc", "Choose from"),
        ("table --dataset cifar-10", "cifar10"),
        ("table --model resnet-18", "resnet18"),
        ("table --model vgg11", "fails on"),
        ("table --model nowhere:build", "Cannot import"),
        ("table --attacks fgsm", "pgd, tgsm, jsma"),
        ("table --pixel-budget 5", "share"),
        ("table --device tpu", "cpu, cuda"),
        ("table --checkpoint absent", "no checkpoint"),
        ("train --out .", "folder"),
        ("train --out a --learning-rate 1e30", "not finite"),
        ("audit absent --dataset digits", "no checkpoint"),
        ("audit absent --dataset digits --norm l2 --min-robust 0.5", "needs --eps"),
        ("report .", "results.json"),
    ],
)
def test_mistakes_get_a_message_and_leave_no_files(arguments, message, capsys, tmp_path):
    try:
        status = main(arguments.split())
    except SystemExit as stop:
        status = stop.code
    assert status == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    history = ["a.history.csv", "a.history.png"] if message == "not finite" else []
    assert sorted(path.name for path in tmp_path.rglob("*.*") if path.is_file()) == history


@pytest.mark.parametrize("defense", ["gccs:fine-tuned", "pgd-at"])
def test_train_load_and_audit(digits, defense, capsys):
    save_named_digits(digits, "abcdefghij")
    train = ["train", "--dataset", "named.npz", "--epochs", "3", "--defense", defense, "--out", "m"]
    assert main(train) == 0
    model = gccs_bench.load("m")
    assert (model.class_names, model.input_shape) == (tuple("abcdefghij"), (1, 8, 8))
    assert isinstance(model, gccs_plugin.GCCSClassifier) == defense.startswith("gccs")
    report = gccs_bench.audit(model, *digits.test.tensors(), eps=0)
    assert report.clean > 0.8 and f"{report.clean:.2%}" in capsys.readouterr().out

    audit = ["audit", "m", "--attack-images", "50", "--eps", "0.02,0.2", "--dataset"]
    assert main([*audit, "named.npz"]) == 0
    small, large = map(float, re.findall(r"robust accuracy +([\d.]+)%", capsys.readouterr().out))
    assert small > 60 > large
    save_named_digits(digits, "abcdefghiz", "other.npz")
    assert main([*audit, "other.npz"]) == 2
    assert main(train) == 2
    errors = capsys.readouterr().err
    assert "trained on the classes" in errors and "--overwrite" in errors


def test_factories(tmp_path, capsys):
    (tmp_path / "own_network.py").write_text(
        "from torch import nn\n"
        "def build(num_classes):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(64, num_classes))\n"
    )
    assert main(["train", "--model", "own_network:build", "--out", "m"]) == 0
    audit = ["--dataset", "digits", "--attack-images", "50"]
    assert main(["audit", "m", *audit]) == 2
    assert main(["audit", "m", "--model", "own_network:build", *audit]) == 0
    assert main(["audit", "own_network:build", *audit]) == 0
    trained, untrained = map(
        float, re.findall(r"clean accuracy +([\d.]+)%", capsys.readouterr().out)
    )
    assert trained > 80 > untrained


def test_a_baseline_does_not_load_as_gccs():
    assert main(["train", "--defense", "cross-entropy", "--epochs", "1", "--out", "m"]) == 0
    with pytest.raises(ValueError, match=r"gccs_bench\.load"):
        gccs_plugin.load("m")


@pytest.mark.parametrize("preset", [name for name in PRESETS if PRESETS[name].accuracies])
@pytest.mark.slow
def test_every_preset_runs_on_other_data_without_its_published_figure(preset, capsys):
    shortened = "--dataset digits --epochs 1 --train-images 24 --test-images 8 --attack-images 1"
    rest = "--defenses gccs --tuning never --attacks pgd --steps 2 --curve-images 0 --effort quick"
    assert main(["table", "--preset", preset, *shortened.split(), *rest.split()]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert PRESETS[preset].options["model"] in printed
    assert "; best-epoch" in next(Path().glob("runs/*/table.md")).read_text()
    assert "Published" not in printed


def test_help_imports_no_torch():
    script = "import atexit, sys; from gccs_bench.cli import main; "
    script += "atexit.register(lambda: print('torch' in sys.modules)); main(['table', '--help'])"
    printed = python("-c", script)
    assert printed.endswith("False\n") and "--defenses" in printed and "--trial-" not in printed


def test_the_help_names_every_part_attack_and_norm(capsys):
    with pytest.raises(SystemExit):
        main(["table", "--help-all"])
    words = set(re.findall(r"[\w-]+", re.sub(r"-\n +", "-", capsys.readouterr().out)))
    assert {*PARTS.classes, *ATTACKS.classes, *NORMS.classes} <= words


def test_a_reader_that_stops_early_is_no_error():
    shutil.copy(ROOT / "tests/data/results-format-1.json", "results.json")
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as pipe, redirect_stdout(pipe):
        assert main(["report", "."]) == 0


@pytest.mark.parametrize(
    ("precision", "native", "warns"),
    [("bf16", False, True), ("bf16", True, False), ("fp32", False, False)],
)
def test_emulated_bf16_draws_a_warning(precision, native, warns, monkeypatch, capsys):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    short = "--device cpu --epochs 1 --train-images 50 --out model"
    assert main(["train", "--precision", precision, *short.split()]) == 0
    assert ("emulates bf16" in capsys.readouterr().err) == warns
