import re
from pathlib import Path

import pytest

from gccs_bench.cli import main
from gccs_bench.options.commands import Experiment
from gccs_bench.options.parsing import read_options
from support import ROOT, results_in

EXPERIMENT = """
defenses = ["cross-entropy", "pgd-at"]
attacks = "pgd,tgsm"
seeds = [3]
epochs = 2
eps = ["8/255", 0.1]
tuning = "never"
best-epoch = true
pretrained = false
attack-images = 20
curve-images = 0
steps = 9
out = "out"

[pgd]
steps = 4
step-size = "2/255"

[pgd-at]
steps = 1
weight-decay = 0.5
"""


pytestmark = pytest.mark.usefixtures("in_tmp", "quick_audit")


def test_a_file_holds_a_whole_experiment(capsys):
    # As Notepad saves it.
    Path("run.toml").write_text(EXPERIMENT, encoding="utf-8-sig", newline="\r\n")
    assert main(["table", "--config", "run.toml"]) == 0
    results = results_in("out")
    settings, pgd = results["protocol"]["settings"], results["protocol"]["stock"]["pgd"]
    assert (settings["eps"], settings["attack_images"]) == ([8 / 255, 0.1], 20)
    assert (pgd["steps"], pgd["step_size"]) == (4, 2 / 255) and settings["best_epoch"]
    found = [(run["row"], run["seed"], run["weight_decay"]) for run in results["runs"]]
    assert found == [("cross-entropy", 3, 0.05), ("pgd-at", 3, 0.5)]
    assert "PGD-AT: options steps=1, weight_decay=0.5" in Path("out/report.html").read_text()

    flags = "--defenses pgd-at --attacks= --seeds 3, --epochs 2 --eps 8/255 --tuning never"
    flags += " --best-epoch --curve-images 0 --train-attack-steps 1 --weight-decay 0.5 --out flags"
    assert main(["table", *flags.split(), "--attack-images=20"]) == 0
    assert results_in("flags")["runs"][0]["outputs"] == results["runs"][1]["outputs"]

    Path("run.toml").write_text(EXPERIMENT.replace("steps = 1", "steps = 2"))
    assert main(["table", "--config", "run.toml"]) == 0
    assert "pgd-at has been edited" in capsys.readouterr().err


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_reads_alike_however_it_was_saved(encoding, newline):
    text = EXPERIMENT.replace('"out"', "'résumé\\new'")
    Path("run.toml").write_text(text, encoding=encoding, newline=newline)
    options = read_options(Experiment, {"config": "run.toml"})
    assert (str(options.out), options.eps) == ("résumé\\new", (8 / 255, 0.1))
    assert options.options["pgd"] == {"steps": 4, "step_size": 2 / 255}


def test_the_docs_example():
    (text,) = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/table.md").read_text(), re.DOTALL)
    Path("run.toml").write_text(text)
    quick = "--epochs=1 --seeds=1 --tuning=never --attack-images=5 --curve-images=0 --out=out"
    assert main(["table", "--config=run.toml", *quick.split()]) == 0
    assert results_in("out")["protocol"]["stock"]["torchattacks/APGD"]["steps"] == 100


def test_a_flag_wins():
    Path("run.toml").write_text(EXPERIMENT)
    flags = ["--steps=2", "--no-best-epoch", "--eps", "0.05", "--defenses=gccs", "--attacks=pgd"]
    assert main(["table", *flags, "--config=run.toml"]) == 0
    results = results_in("out")
    protocol = results["protocol"]
    assert protocol["stock"]["pgd"]["steps"] == 2
    assert protocol["settings"]["eps"] == [0.05] and not protocol["settings"]["best_epoch"]
    assert [run["row"] for run in results["runs"]] == ["gccs"]


def test_the_other_commands_take_one(capsys):
    Path("train.toml").write_text('epochs = 2\nout = "m"\n[gccs]\nkurtosis-weight = 0\n')
    Path("audit.toml").write_text('dataset = "digits"\neps = [0.01, 0.02]\nattack-images = 10\n')
    assert main(["train", "--config=train.toml"]) == 0
    assert main(["audit", "m", "--config=audit.toml"]) == 0
    assert capsys.readouterr().out.count("10 images, L∞") == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("attack_images = 5", "Did you mean 'attack-images'?"),
        ("epoch = 5", "Did you mean 'epochs'?"),
        ("[pdg]\nsteps = 5", "Did you mean 'pgd'?"),
        ("[attacks.pgd]\nsteps = 5", "such as [pgd]"),
        ("[gccs]\ncovarience = 'full'", "covariance"),
        ("[gccs]\ncovariance = 'dense'", "diagonal, full"),
        ("[gccs]\ngrid = [7, 30]", "4 different values"),
        ("[gccs]\nweight-decay = -1", "greater than or equal to 0"),
        ("[pgd]\nstep-size = '2/0'", "not a number"),
        ("[pgd]\nsteps = 1_000_000_000", "limit"),
        ("pretrained = 'no'", "true or false"),
        ("epochs = true", "not true or false"),
        ("epochs = 2.5", "whole number"),
        ("eps = 8/255", "line 1"),
        ("out = 2026-01-01", "dates"),
    ],
)
def test_mistakes(text, message, capsys):
    Path("run.toml").write_text(text)
    try:
        status = main(["table", "--config", "run.toml"])
    except SystemExit as stop:
        status = stop.code
    assert status == 2 and message in capsys.readouterr().err.splitlines()[-1]
    assert not Path("runs").exists()
