import re
import runpy
import sys
from pathlib import Path

import pytest

from latex import compiled
from support import ROOT, csv_in


@pytest.fixture
def figures(capsys, monkeypatch, tmp_path, short_search):
    """Run an example, and return the percentages that it prints."""

    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(ROOT / "examples")
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        found = re.findall(r"^([A-Za-z ]+?):? +([\d.]+)%", capsys.readouterr().out, re.MULTILINE)
        return {label: float(value) for label, value in found}

    return run


def test_training_loop(figures):
    assert figures("training_loop.py")["clean"] > 90


@pytest.mark.slow
def test_robust_training(figures):
    printed = figures("robust_training.py")
    assert printed["clean accuracy"] > 90
    assert printed["robust accuracy"] > 70


def test_few_images(figures):
    printed = figures("few_images.py")
    assert printed["clean accuracy"] > 85
    assert printed["robust accuracy"] > 55


def test_art_attack(figures):
    printed = figures("art_attack.py")
    assert printed["clean"] > printed["ART PGD"] >= printed["robust accuracy"]


def test_torchattacks_attack(figures):
    printed = figures("torchattacks_attack.py")
    assert printed["clean"] > printed["torchattacks TGSM"] > printed["torchattacks PGD"]


@pytest.mark.slow
def test_fine_tune_timm(figures, quick_audit):
    printed = figures("fine_tune_timm.py", "--model=test_resnet", "--no-pretrained", "--epochs=6")
    assert printed["clean accuracy"] > max(60, printed["robust accuracy"])


@pytest.mark.slow
@pytest.mark.figures
def test_own_defense(figures):
    figures("own_defense.py")
    worst = {row["row"]: float(row["worst_case"]) for row in csv_in("runs/own-defense")}
    assert worst["own_defense:logit_pairing"] > worst["cross-entropy"] + 10
    assert worst["own_defense:cross_entropy"] != worst["cross-entropy"]
    assert "Logit pairing (ours)" in Path("runs/own-defense/table.md").read_text()
    assert "Logit pairing (ours)" in compiled(Path.cwd(), "runs/own-defense")
