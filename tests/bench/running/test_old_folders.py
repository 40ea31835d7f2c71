"""tests/data/run-ff03f74 is as that release wrote it, less the files that a redraw makes."""

import shlex
import shutil
from pathlib import Path

import pytest

import gccs_bench
from gccs_bench.cli import main
from gccs_bench.training import Trainer
from support import ROOT, accuracy, csv_in, results_in

STORED = ROOT / "tests/data/run-ff03f74"
FOLDER = Path("runs/digits-cf27ba")  # The name that it gave the folder.
OLD = results_in(STORED)
COMMAND = shlex.split(OLD["commands"][0])[1:]


@pytest.fixture(autouse=True)
def copied(in_tmp, quick_audit):
    shutil.copytree(STORED, FOLDER)


def assert_old_runs_are_whole():
    for old, new in zip(OLD["runs"], results_in(FOLDER)["runs"][:4], strict=True):
        new["outputs"] = {key: new["outputs"][key] for key in old["outputs"]}
        assert old.items() <= new.items()


@pytest.mark.figures
def test_it_redraws_with_every_figure(capsys):
    assert main(["report", str(FOLDER)]) == 0
    for old, new in zip(csv_in(STORED), csv_in(FOLDER), strict=True):
        assert list(old.items()) == list(new.items())[: len(old)]
    assert results_in(FOLDER) == OLD
    printed = " ".join(capsys.readouterr().out.split())
    assert "earlier release's protocol" in printed and "TRADES: seed 0: weaker" in printed
    assert "earlier release's audit" in printed


def test_it_takes_another_seed_with_its_own_picks(digits, capsys):
    assert main([*COMMAND, "--seeds", "2"]) == 0
    printed = capsys.readouterr()
    assert "Reusing 4" in printed.err and "Tuning" not in printed.err
    assert_old_runs_are_whole()
    runs = results_in(FOLDER)["runs"]
    assert runs[0]["weight_decay"] == 0.05 * OLD["tuning"]["cross-entropy"]["pick"]
    for old, new in zip(runs[:4], runs[4:], strict=True):
        for key in ("row", "weight_decay", "learning_rate", "epochs", "protocol_version"):
            assert old[key] == new[key]
        assert new["setting"].startswith(old["setting"]) and new["seed"] == 1
    assert "TRADES: seed 0: weaker" in printed.out
    for run in runs:
        found = accuracy(gccs_bench.load(FOLDER / run["checkpoint"]), *digits.test.tensors())
        assert found == pytest.approx(run["outcomes"]["clean"]["correct"] / 450, abs=0.003)


def test_a_new_row_is_tuned_afresh_and_told_apart(monkeypatch, capsys):
    fit, fitted = Trainer.fit, []

    def watched(self, defense, seed, **options):
        fitted.append((defense.name, seed))
        return fit(self, defense, seed, **options)

    monkeypatch.setattr(Trainer, "fit", watched)
    assert main([*COMMAND, "--defenses", "gce:fine-tuned"]) == 0
    assert ("cross-entropy", 0) not in fitted  # It starts from the stored weights.
    assert_old_runs_are_whole()
    assert len(results_in(FOLDER)["tuning"]["gce:fine-tuned"]["trials"]) == 9
    assert [row["protocol_version"] for row in csv_in(FOLDER)] == ["1"] * 4 + ["2"]
    lines = capsys.readouterr().out.splitlines()
    daggers = {line.split()[0]: "†" in line for line in lines if line.startswith((" GCE", " Jac"))}
    assert daggers == {"Jacobian": True, "GCE,": False}
    for name in ("table.md", "table.tex", "report.html"):
        assert "not a fair comparison" in (FOLDER / name).read_text()


def test_overwriting_leaves_nothing_of_the_old_protocol():
    assert main([*COMMAND, "--defenses", "cross-entropy=1", "--overwrite"]) == 0
    assert "†" not in (FOLDER / "table.md").read_text()
    assert not {path.name for path in STORED.glob("work/*/*")} & {p.name for p in FOLDER.rglob("*")}
