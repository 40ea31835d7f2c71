"""The folders in tests/data are as their releases wrote them, less some files that are drawn."""

import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import gccs_bench
from gccs_bench.auditing.attacks.schedule import EFFORTS
from gccs_bench.cli import main
from gccs_bench.training.trainer import Trainer
from support import ROOT, accuracy, bits, csv_in, results_in

# Each with the name that its release gave it.
FOLDERS = {"run-ff03f74": "runs/digits-cf27ba", "run-28da763": "runs/digits-499489"}
SHORT = ["--tune=decay", "--decay-factors=2", "--tune-for-clean", "--trial-repeats=1"]


@pytest.fixture(params=FOLDERS)
def old(request, in_tmp, quick_audit):
    stored, folder = ROOT / "tests/data" / request.param, Path(FOLDERS[request.param])
    shutil.copytree(stored, folder)
    results = results_in(stored)
    command = shlex.split(results["commands"][0])[1:]
    return SimpleNamespace(stored=stored, folder=folder, results=results, command=command)


@pytest.mark.figures
@pytest.mark.slow
def test_it_redraws_with_every_figure(old, capsys):
    assert main(["report", str(old.folder)]) == 0
    for before, now in zip(csv_in(old.stored), csv_in(old.folder), strict=True):
        assert list(before.items()) == list(now.items())[: len(before)]
    assert results_in(old.folder) == old.results
    assert "An earlier release tuned" in " ".join(capsys.readouterr().out.split())
    for name in ("table.md", "table.tex", "report.html"):
        assert "may not be a fair comparison" in (old.folder / name).read_text()


@pytest.mark.slow
def test_another_seed_measures_its_rows_again_and_keeps_the_old_results(old, digits, capsys):
    assert main([*old.command, *SHORT, "--retune", "--seeds=2", f"--out={old.folder}"]) == 0
    assert "measured again" in capsys.readouterr().err.partition("Tuning")[0]
    assert results_in(old.folder / "earlier/1") == old.results
    runs = results_in(old.folder)["runs"]
    assert len(runs) == 2 * len(old.results["runs"])
    for run in runs:
        found = accuracy(gccs_bench.load(old.folder / run["checkpoint"]), *digits.test.tensors())
        assert found == pytest.approx(run["outcomes"]["clean"]["correct"] / 450, abs=0.003)


@pytest.mark.slow
def test_a_new_row_joins_when_all_are_tuned_again(old):
    command = [*old.command, "--defenses=gce", f"--out={old.folder}"]
    assert main([*command, "--retune", *SHORT]) == 0
    (kept,) = old.folder.glob("earlier/*/results.json")
    assert results_in(kept.parent) == old.results
    runs = results_in(old.folder)["runs"]
    rows = sorted(["gce", *(run["row"] for run in old.results["runs"])])
    assert sorted(run["row"] for run in runs) == rows
    assert {(run["protocol_version"], run["weight_decay"]) for run in runs} == {(3, 0.1)}
    assert "earlier release" not in (old.folder / "table.md").read_text()


@pytest.mark.slow
def test_overwriting_leaves_nothing_of_the_earlier_rule(old):
    command = ["table", "--defenses=cross-entropy=1", "--epochs=3", "--attacks=", "--overwrite"]
    command += ["--attack-images=20", "--curve-images=0", f"--out={old.folder}"]
    assert main(command) == 0
    assert "earlier release" not in (old.folder / "table.md").read_text()
    assert [run["row"] for run in results_in(old.folder)["runs"]] == ["cross-entropy=1"]


@pytest.mark.parametrize("old", ["run-ff03f74"], indirect=True)
def test_what_was_weaker_in_the_first_format_is_declared(old, capsys):
    assert main(["report", str(old.folder)]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "TRADES: seed 0: weaker" in printed and "earlier release's audit" in printed


@pytest.mark.parametrize("old", ["run-28da763"], indirect=True)
@pytest.mark.slow
def test_its_rows_are_audited_again_without_training(old, monkeypatch):
    monkeypatch.setitem(EFFORTS, "thorough", EFFORTS["quick"])
    monkeypatch.delattr(Trainer, "fit")
    assert main([*old.command, "--reaudit", "--effort=thorough"]) == 0
    results = results_in(old.folder)
    assert results["protocol"]["settings"]["effort"] == "thorough"
    for before, now in zip(old.results["runs"], results["runs"], strict=True):
        assert now["outcomes"]["clean"] == before["outcomes"]["clean"]
        assert (bits(now["outcomes"]["worst_case"]) <= bits(before["outcomes"]["worst_case"])).all()
        assert now["audit_version"] > before["audit_version"]
    (kept,) = old.folder.glob("earlier/*/results.json")
    assert results_in(kept.parent) == old.results


@pytest.mark.parametrize("old", ["run-28da763"], indirect=True)
def test_a_new_audit_is_never_mixed_with_one_at_another_budget(old, capsys):
    flags = [flag for flag in old.command if flag not in ("--eps", "0.05,0.1")]
    assert main([*flags, "--reaudit"]) == 2
    assert "eps" in capsys.readouterr().err
