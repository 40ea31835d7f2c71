import errno
import json
import os
import subprocess
import sys
import time

import numpy as np
import pytest
from filelock import FileLock

from gccs_bench.cli import main
from gccs_bench.results import Outcomes
from support import ONE_THREAD, torchrun

QUICK = ["table", "--epochs", "4", "--attack-images", "40", "--jsma-images", "10"]
QUICK += ["--curve-images", "0", "--tuning", "never"]
ROWS = ["--defenses", "cross-entropy,gccs:fine-tuned,jacobian"]


def table(out, *arguments):
    return main([*QUICK, "--out", str(out), *map(str, arguments)])


def results(out):
    return json.loads((out / "results.json").read_text())


def outcomes(out):
    return {(run["row"], run["seed"]): run["outcomes"] for run in results(out)["runs"]}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("table")
    assert table(out, *ROWS) == 0
    return out


def test_the_default_rows_with_their_stored_picks(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (
        main(["table", "--attack-images", "30", "--jsma-images", "5", "--curve-images", "0"]) == 0
    )
    (out,), printed = (tmp_path / "runs").iterdir(), capsys.readouterr()
    runs = results(out)["runs"]
    assert [run["epochs"] for run in runs] == [20, 28] * 5
    assert all(run["outcomes"]["clean"]["correct"] > 0.9 * 450 for run in runs)
    assert "Tuning" not in printed.err and len(results(out)["tuning"]) == 10
    for text in ("Cross-Lipschitz, fine-tuned", "20 steps of 0.025, random start", "Seeds: 0"):
        assert text in " ".join(printed.out.split()) and text in (out / "table.md").read_text()


def test_the_worst_case_lies_within_every_linf_attack(unbroken):
    for stored in outcomes(unbroken).values():
        bits = {name: Outcomes(**packed).unpacked() for name, packed in stored.items()}
        assert (bits["worst_case"] <= bits["pgd"] & bits["tgsm"] & bits["clean"][:40]).all()
        assert 0 < bits["pgd"].sum() < bits["clean"][:40].sum()


def test_tuning_picks_by_its_rule_and_never_reads_the_test_images(tmp_path, digits):

    x, y = (part.numpy() for part in digits.train.sample(400).tensors())
    picks = []
    for name, x_test in (("real", x[:50]), ("blank", 0 * x[:50])):
        np.savez(tmp_path / "data.npz", x_train=x, y_train=y, x_test=x_test, y_test=y[:50])
        options = ["--dataset", tmp_path / "data.npz", "--tuning", "always", "--attacks", ""]
        assert table(tmp_path / name, "--defenses", "jacobian", *options) == 0
        picks.append(results(tmp_path / name)["tuning"]["jacobian"])
    assert picks[0] == picks[1]
    scores = {
        trial["setting"]: trial["clean"] + trial["worst_case"] for trial in picks[0]["trials"]
    }
    assert scores[picks[0]["pick"]] == max(scores.values()) > min(scores.values())


def test_killed_at_any_moment_it_resumes_to_the_same_result(unbroken, tmp_path):
    command = [sys.executable, "-m", "gccs_bench", *QUICK, *ROWS, "--out", str(tmp_path)]
    # In the first row's training, then among the attacks of a later row.
    for pattern, count in (("*.safetensors", 1), ("*.json", 8)):
        with subprocess.Popen(command, env=ONE_THREAD, stderr=subprocess.DEVNULL) as process:
            while len(list(tmp_path.glob(f"work/*/[!.]{pattern}"))) < count:
                assert process.poll() is None
                time.sleep(0.005)
            process.kill()
        assert len(outcomes(tmp_path)) < 3
    assert table(tmp_path, *ROWS) == 0
    assert outcomes(tmp_path) == outcomes(unbroken)


def test_torchrun_gives_the_same_result(unbroken, tmp_path):
    printed = torchrun("-m", "gccs_bench", *QUICK, *ROWS, "--out", tmp_path)
    assert printed.count("Jacobian") == 1
    assert outcomes(tmp_path) == outcomes(unbroken)


def test_adding_a_row_or_seed_reuses_what_is_finished(unbroken, tmp_path, capsys):
    (tmp_path / "results.json").write_bytes((unbroken / "results.json").read_bytes())
    assert table(tmp_path, "--defenses", "cross-entropy,mmc", "--seeds", "2") == 0
    assert "Reusing 1 finished" in capsys.readouterr().err
    assert results(tmp_path)["runs"][:3] == results(unbroken)["runs"]
    added = outcomes(tmp_path)
    assert len(added) == 6 and added["mmc", 0] != added["mmc", 1]


def test_another_runs_results_are_never_overwritten_silently(tmp_path, capsys):
    assert table(tmp_path, "--defenses", "gccs") == 0
    (tmp_path / "notes.txt").write_text("mine")
    before = outcomes(tmp_path)
    assert table(tmp_path, "--defenses", "gccs", "--eps", "8/255") == 2
    assert "eps was 0.1" in capsys.readouterr().err
    with FileLock(tmp_path / ".lock"):
        assert table(tmp_path, "--defenses", "gccs", "--overwrite") == 2
    assert "Another run" in capsys.readouterr().err
    assert outcomes(tmp_path) == before
    assert table(tmp_path, "--defenses", "gccs", "--eps", "8/255", "--overwrite") == 0
    assert outcomes(tmp_path) != before and (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize("name", ["results.json", "table.md"])
def test_foreign_files_are_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    assert table(tmp_path, "--defenses", "gccs") == 2
    assert (tmp_path / name).read_text() == "{}"


def test_a_full_disk_loses_nothing(unbroken, tmp_path, monkeypatch, capsys):
    def fills_up(_):
        if (tmp_path / "results.json").exists() and results(tmp_path)["runs"]:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fills_up)
        assert table(tmp_path, *ROWS) == 2
    assert "No space" in capsys.readouterr().err and len(outcomes(tmp_path)) == 1
    assert table(tmp_path, *ROWS) == 0
    assert outcomes(tmp_path) == outcomes(unbroken)


@pytest.mark.parametrize("rate", ["1e30", "1e-12"])
def test_a_collapsed_run_is_marked(tmp_path, capsys, rate):
    assert table(tmp_path, "--defenses", "cross-entropy", "--learning-rate", rate) == 0
    assert "COLLAPSED" in capsys.readouterr().out
    assert "worst_case" not in outcomes(tmp_path)["cross-entropy", 0]


def test_ones_own_loss_and_saved_model_become_rows(unbroken, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    source = "import torch\ndef loss(model, x, y):\n"
    source += "    return torch.nn.functional.cross_entropy(model(x), y)\n"
    (tmp_path / "own_loss.py").write_text(source)
    assert main(["train", "--defense", "jacobian", "--epochs", "4", "--out", "saved.st"]) == 0
    rows = ["--defenses", "own_loss:loss", "--checkpoint", "saved.st"]
    assert table(out := tmp_path / "out", *rows) == 0
    assert outcomes(out)["own_loss:loss", 0] == outcomes(unbroken)["cross-entropy", 0]
    assert outcomes(out)["saved.st", 0]["clean"] == outcomes(unbroken)["jacobian", 0]["clean"]
    (tmp_path / "own_loss.py").write_text(source + "# changed\n")
    assert table(out, *rows) == 2
    assert "has changed" in capsys.readouterr().err


def test_torchattacks_and_the_reference_as_columns(tmp_path):
    options = ["--toolkit", "torchattacks", "--attacks", "pgd,jsma,autoattack", "--eps", "0.25"]
    assert table(tmp_path, "--defenses", "gccs", *options) == 0
    text = (tmp_path / "table.md").read_text()
    assert "| AutoAttack |" in text and "JSMA (torchattacks)" in text
    assert outcomes(tmp_path)["gccs", 0]["autoattack"]["correct"] == 0
