import errno
import os
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score

import gccs_bench
import linear
from gccs_bench.cli import main
from gccs_bench.storage.output import output_folder
from gccs_bench.tables.records import Outcomes
from gccs_plugin import GCCSClassifier
from processes import forked, torchrun
from support import ROOT, accuracy, csv_in, results_in

QUICK = ["table", "--epochs", "4", "--attack-images", "40"]
QUICK += ["--curve-images", "0", "--tuning", "never", "--effort", "quick"]
JSMA = "--jsma-images=10"
ROWS = ["--defenses", "cross-entropy,gccs:fine-tuned,jacobian"]


def table(out, *arguments):
    fewer = [] if any(str(flag).startswith("--attacks") for flag in arguments) else [JSMA]
    return main([*QUICK, *fewer, "--out", str(out), *map(str, arguments)])


def outcomes(out):
    return {(run["row"], run["seed"]): run["outcomes"] for run in results_in(out)["runs"]}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("table")
    assert table(out, *ROWS) == 0
    return out


@pytest.mark.slow
def test_the_default_rows_with_their_stored_picks(in_tmp, short_search, capsys):
    command = [
        "table",
        "--attack-images=10",
        "--jsma-images=2",
        "--curve-images=0",
        "--effort=quick",
    ]
    assert main([*command, "--tune-only"]) == 0
    (out,) = (in_tmp / "runs").iterdir()
    assert [len(tuning["trials"]) for tuning in results_in(out)["tuning"].values()] == [16] * 10
    assert "Tuning" not in capsys.readouterr().err

    assert main([*command, "--defenses=gccs,cross-lipschitz:fine-tuned"]) == 0
    runs, printed = results_in(out)["runs"], capsys.readouterr()
    assert [run["epochs"] for run in runs] == [20, 28] and "Tuning" not in printed.err
    assert all(run["outcomes"]["clean"]["correct"] > 0.9 * 450 for run in runs)
    for text in ("Cross-Lipschitz, fine-tuned", "20 steps of 0.025, random start", "Seeds: 0"):
        assert text in (out / "table.md").read_text()


def test_the_worst_case_lies_within_every_linf_attack(unbroken):
    for stored in outcomes(unbroken).values():
        bits = {name: Outcomes(**packed).unpacked() for name, packed in stored.items()}
        assert (bits["worst_case"] <= bits["pgd"] & bits["tgsm"] & bits["clean"][:40]).all()
        assert 0 < bits["pgd"].sum() < bits["clean"][:40].sum()


def test_the_l0_worst_case_lies_within_jsma(unbroken):
    for stored, row in zip(outcomes(unbroken).values(), csv_in(unbroken), strict=True):
        stock, worst = (Outcomes(**stored[key]).unpacked() for key in ("jsma", "worst_case_jsma"))
        assert (worst <= stock).all() and worst.sum() < stock.sum()
        assert float(row["worst_case_jsma"]) == pytest.approx(100 * worst.mean())


@pytest.mark.slow
def test_killed_at_any_moment_it_resumes_to_the_same_result(unbroken, tmp_path):
    command = ["gccs_bench", *QUICK, JSMA, *ROWS, "--out", tmp_path]
    # In the first row's training, then among the attacks of a later row.
    for count in (1, 8):
        with forked(*command, log=os.devnull) as process:
            while len(list(tmp_path.glob("work/*/[!.]*.safetensors"))) < count:
                assert process.is_alive()
                time.sleep(0.005)
        assert len(outcomes(tmp_path)) < 3
    assert table(tmp_path, *ROWS) == 0
    assert outcomes(tmp_path) == outcomes(unbroken) and not (tmp_path / "work").exists()
    for run in results_in(unbroken)["runs"]:
        name = run["checkpoint"]
        assert (tmp_path / name).read_bytes() == (unbroken / name).read_bytes()


@pytest.mark.slow
def test_torchrun_tunes_and_attacks_as_one_process_does(tmp_path):
    rows = [
        "--defenses=gccs:fine-tuned",
        "--tuning=always",
        "--decay-factors=1,16",
        "--attacks=pgd",
    ]
    rows += [
        "--train-images=200",
        "--epochs=3",
        "--batch-size=20",
        "--eps=0.02",
        "--tune=decay,rate",
        "--tune-for-clean",
    ]
    printed = torchrun("-m", "gccs_bench", *QUICK, *rows, "--out", tmp_path / "two")
    assert printed.count("accuracy in %") == 1
    assert table(tmp_path / "one", *rows) == 0
    assert results_in(tmp_path / "two")["tuning"] == results_in(tmp_path / "one")["tuning"]
    assert outcomes(tmp_path / "two") == outcomes(tmp_path / "one")


def test_adding_a_row_or_seed_reuses_what_is_finished(unbroken, tmp_path, capsys):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    assert table(tmp_path, "--defenses", "cross-entropy,mmc", "--seeds", "2") == 0
    assert "Reused from the folder" in capsys.readouterr().err
    assert results_in(tmp_path)["runs"][:3] == results_in(unbroken)["runs"]
    added = outcomes(tmp_path)
    assert len(added) == 6 and added["mmc", 0] != added["mmc", 1]


def test_another_runs_results_are_never_overwritten_silently(tmp_path, capsys):
    assert table(tmp_path, "--defenses", "gccs") == 0
    (tmp_path / "notes.txt").write_text("mine")
    before = outcomes(tmp_path)
    assert table(tmp_path, "--defenses", "gccs", "--eps", "8/255") == 2
    assert "eps was 0.1" in capsys.readouterr().err
    with output_folder(tmp_path, "table"):
        assert table(tmp_path, "--defenses", "gccs", "--overwrite") == 2
    assert "Another run" in capsys.readouterr().err
    assert outcomes(tmp_path) == before
    assert table(tmp_path, "--defenses", "gccs", "--eps", "8/255", "--overwrite") == 0
    assert outcomes(tmp_path) != before and (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize("name", ["results.json", "table.md", "checkpoints/gccs-seed0.safetensors"])
def test_foreign_files_are_left_alone(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    assert table(tmp_path, "--defenses", "gccs") == 2
    assert (tmp_path / name).read_text() == "{}"


def test_a_full_disk_loses_nothing(unbroken, tmp_path, monkeypatch, capsys):
    def fills_up(_):
        if (tmp_path / "results.json").exists() and results_in(tmp_path)["runs"]:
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
    assert table(out, *rows) == 0
    assert "measured again: own_loss:loss." in capsys.readouterr().err


def test_torchattacks_and_the_reference_as_columns(tmp_path):
    options = ["--toolkit", "torchattacks", "--attacks", "pgd,jsma,autoattack", "--eps", "0.25"]
    assert table(tmp_path, "--defenses", "gccs", *options) == 0
    text = (tmp_path / "table.md").read_text()
    assert "| AutoAttack |" in text and "JSMA (torchattacks)" in text
    assert outcomes(tmp_path)["gccs", 0]["autoattack"]["correct"] == 0


def test_every_row_is_a_checkpoint_to_take_away(unbroken, digits, capsys):
    for run in results_in(unbroken)["runs"]:
        model = gccs_bench.load(unbroken / run["checkpoint"])
        assert isinstance(model, GCCSClassifier) == run["row"].startswith("gccs")
        assert (
            round(450 * accuracy(model, *digits.test.tensors()))
            == run["outcomes"]["clean"]["correct"]
        )
    audit = ["audit", str(unbroken / run["checkpoint"]), "--dataset=digits", "--attack-images=40"]
    assert main([*audit, "--effort=quick"]) == 0
    assert f"robust accuracy  {run['by_attack']['restarts']:.1%}" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["test_resnet", "torchvision/shufflenet_v2_x0_5"])
def test_a_library_network_with_a_grey_stem_loads_by_itself(tmp_path, digits, name):
    options = ["--model", name, "--epochs", 1, "--attacks=", "--attack-images", 1]
    assert table(tmp_path, "--defenses", "cross-entropy", *options) == 0
    (run,) = results_in(tmp_path)["runs"]
    found = accuracy(gccs_bench.load(tmp_path / run["checkpoint"]), *digits.test.tensors())
    assert round(450 * found) == run["outcomes"]["clean"]["correct"]


def test_overwrite_spares_what_is_not_its_own(tmp_path, capsys):
    assert table(tmp_path, "--defenses", "gccs") == 0
    kept = tmp_path / results_in(tmp_path)["runs"][0]["checkpoint"]
    assert table(tmp_path, "--defenses", "mmc", "--checkpoint", kept, "--overwrite") == 2
    assert "would delete" in capsys.readouterr().err
    mine = shutil.copy(kept, kept.with_name("mine"))
    assert table(tmp_path, "--defenses", "mmc", "--overwrite") == 0
    assert mine.exists() and not kept.exists()


def test_balanced_accuracy_on_a_long_tail(tmp_path, digits):
    arrays = {}
    for name, split in (("train", digits.train), ("test", digits.test)):
        x, y = split.tensors()
        kept = (y < 3) | (torch.arange(len(y)) % (25 if name == "train" else 3) == 0)
        arrays |= {f"x_{name}": x[kept], f"y_{name}": y[kept]}
    np.savez(tmp_path / "tail.npz", **arrays)
    options = [
        "--dataset",
        tmp_path / "tail.npz",
        "--attacks=",
        "--attack-images",
        1000,
        "--epochs",
        15,
    ]
    assert table(tmp_path, "--defenses", "cross-entropy,balanced-softmax", *options) == 0
    x, y, rows = arrays["x_test"], arrays["y_test"], csv_in(tmp_path)
    for run, row in zip(results_in(tmp_path)["runs"], rows, strict=True):
        predictions = gccs_bench.load(tmp_path / run["checkpoint"])(x).argmax(dim=1)
        expected = 100 * balanced_accuracy_score(y, predictions)
        assert float(row["balanced_clean"]) == pytest.approx(expected, abs=0.01)
        assert float(row["balanced_clean_low"]) < expected < float(row["balanced_clean_high"])
        assert float(row["balanced_worst_case"]) < float(row["worst_case"])
    assert float(rows[1]["balanced_clean"]) > float(rows[0]["balanced_clean"]) + 10
    assert "| Clean | Clean, balanced |" in (tmp_path / "table.md").read_text()


@pytest.mark.parametrize("mask", [[], ["--mask-other-classes"]])
@pytest.mark.figures
def test_a_checkpoint_is_whatever_the_audit_takes(in_tmp, digits, mask):
    """Here it is a function, whose model has more outputs than the data has classes."""
    source = "import linear, torch\ndef load():\n"
    source += (
        "    return torch.nn.Sequential(linear.trained(), torch.nn.ConstantPad1d((0, 2), -9.0))"
    )
    (in_tmp / "wider.py").write_text(source)
    flags = ["--defenses=none", "--checkpoint=wider:load", "--attacks=pgd", "--attack-images=50"]
    assert main(["table", "--curve-images=0", "--effort=quick", "--out=out", *flags, *mask]) == 0
    found = outcomes("out")["wider:load", 0]["clean"]["correct"]
    assert found == round(450 * accuracy(linear.trained(), *digits.test.tensors()))


@pytest.mark.slow
def test_rows_side_by_side_resume_to_the_same_bytes(in_tmp):
    def command(out):
        flags = [*QUICK[1:], JSMA, *ROWS, f"--out={out}"]
        return [sys.executable, ROOT / "benchmarks/robustness_table.py", *flags]

    environment = os.environ | {"OMP_NUM_THREADS": "2"}
    with subprocess.Popen(command("killed"), env=environment) as process:
        while len(list(in_tmp.glob("killed/work/*/[!.]*.safetensors"))) < 3:
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    for out in ("killed", "unbroken"):
        subprocess.run(command(out), env=environment, check=True)
    assert results_in("killed")["runs"] == results_in("unbroken")["runs"]
    for path in in_tmp.glob("unbroken/checkpoints/*"):
        assert path.read_bytes() == (in_tmp / "killed/checkpoints" / path.name).read_bytes()
