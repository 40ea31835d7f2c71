"""`gccs audit` without a budget, with several models, as a gate, and after an interruption."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import gccs_bench
import linear
from gccs_bench.auditing.attacks.search import Search
from gccs_bench.cli import main
from support import ROOT, save_images

COMMAND = ["audit", "--model=linear:build", "--dataset=data.npz"]


@pytest.fixture(autouse=True)
def files(in_tmp):
    np.savez("data.npz", x_test=linear.X, y_test=linear.Y)
    torch.save(linear.trained().state_dict(), "good.pt")
    weak = linear.trained()
    weak[1].weight.data[5:] = 0  # It never says 5 to 9.
    torch.save(weak.state_dict(), "weak.pt")


def lines_of(folder):
    return list(csv.DictReader(Path(folder, "images.csv").read_text().splitlines()))


def test_without_a_budget_it_draws_the_curve_and_keeps_the_usual_one(capsys):
    assert main([*COMMAND, "good.pt", "--out=out"]) == 0
    assert (
        "median" in capsys.readouterr().out
        and 'class="curve"' in Path("out/audit.html").read_text()
    )
    (report,) = gccs_bench.load_audit("out")
    assert report.eps == 8 / 255 and torch.equal(report.survived, linear.survivors(eps=8 / 255))
    lines = lines_of("out")
    assert [line["fell"] == "False" for line in lines] == report.survived.tolist()
    assert [float(line["distance"]) > 0.1 for line in lines] == linear.survivors().tolist()


def test_a_norm_without_a_usual_budget_has_the_curve_alone():
    assert main([*COMMAND, "good.pt", "--norm=l2", "--effort=quick", "--out=out"]) == 0
    (report,) = gccs_bench.load_audit("out")
    found = [float(line["distance"]) for line in lines_of("out")]
    assert len(found) == 50 and report.distances.tolist() == pytest.approx(found)
    for gate in ("--min-robust=0.1", "--baseline=out"):
        assert main([*COMMAND, "good.pt", "--norm=l2", gate]) == 2


def test_saved_distances_load_whole_even_without_their_examples():
    x, y = linear.X[:8], linear.Y[:8]
    report = gccs_bench.distances(linear.trained(), x, y, norm="l2", targets=3, effort="quick")
    report.save("out")
    (loaded,) = gccs_bench.load_audit("out")
    assert loaded.to_dict() == report.to_dict() and loaded.distances[3].isinf()
    assert torch.equal(loaded.adversarial, report.adversarial)
    Path("out/examples.safetensors").unlink()
    (loaded,) = gccs_bench.load_audit("out")
    loaded.save("again")
    assert str(loaded) == str(report) and lines_of("again") == lines_of("out")


def test_a_line_for_each_image_in_which_names_stay_text():
    names = [f"={digit}" for digit in range(10)]
    save_images("photos", linear.X, linear.Y, names)
    assert main([*COMMAND, "good.pt", "--dataset=photos", "--eps=0.1", "--out=out"]) == 0
    (report,), model = gccs_bench.load_audit("out"), linear.trained()
    for line, example in zip(lines_of("out"), report.adversarial, strict=True):
        at = int(Path(line["file"]).stem)
        assert line["label"] == f"'={linear.Y[at]}"
        assert line["prediction"] == f"'={model(linear.X)[at].argmax()}"
        assert (line["fell"] == "False") == linear.survivors()[at] == (line["distance"] == "")
        assert line["fell_to"] in ("", f"'={model(example[None]).argmax()}")


def test_a_users_table_of_images_is_not_replaced():
    shutil.copytree(ROOT / "tests/data/audit-format-1", "out")
    Path("out/images.csv").write_text("mine")
    assert main([*COMMAND, "good.pt", "--eps=0", "--out=out"]) == 2
    assert Path("out/images.csv").read_text() == "mine"


def test_a_target_class_by_name(capsys):
    assert main([*COMMAND, "good.pt", "--eps=0.9", "--target-class=3", "--out=out"]) == 0
    assert torch.equal(gccs_bench.load_audit("out")[0].survived, linear.Y == 3)
    assert main([*COMMAND, "good.pt", "--target-class=three"]) == 2


def test_several_models_are_paired_and_attack_one_another(capsys):
    shutil.copy("good.pt", "twin.pt")
    assert main([*COMMAND, "good.pt", "weak.pt", "twin.pt", "--eps=0.2", "--out=out"]) == 0
    assert "at L∞ 0.2, in points, 95% intervals\n2 minus 1" in capsys.readouterr().out
    record = json.loads(Path("out/comparison.json").read_text())
    good, weak, _ = (gccs_bench.load_audit(Path("out", one))[0] for one in record["folders"])
    (budget,) = record["budgets"]
    stored = json.loads((ROOT / "tests/data/comparison-format-1.json").read_text())
    assert stored.keys() <= record.keys() and stored["budgets"][0].keys() <= budget.keys()
    assert (
        budget["differences"][0]["robust"]["difference"]
        == gccs_bench.compare(weak, good).difference
    )
    exact = float(linear.survivors(eps=0.2).double().mean())
    assert budget["transfer"][0][0] == exact == pytest.approx(budget["transfer"][0][2])
    assert budget["transfer"][1][0] > exact


def test_each_models_page_sets_it_beside_the_others():
    shutil.copy("good.pt", "twin.pt")
    assert main([*COMMAND, "good.pt", "weak.pt", "twin.pt", "--eps=0", "--out=out"]) == 0
    for folder, expected in {
        "1-good.pt": ["This model", "Worse", "No clear gap"],
        "2-weak.pt": ["Better", "This model", "Better"],
    }.items():
        page = Path("out", folder, "audit.html").read_text()
        assert re.findall(r'\.pt</td><td class="text">([\w ]+)', page) == expected


def test_the_gate(capsys):
    assert main([*COMMAND, "good.pt", "--eps=0.1", "--out=before"]) == 0
    gate = [*COMMAND, "--baseline=before", "--effort=quick"]
    assert main([*gate, "good.pt", "--min-clean=0.9"]) == 0
    assert main([*gate, "weak.pt", "--eps=0.1"]) == 1
    assert "clean accuracy is" in capsys.readouterr().err
    assert main([*COMMAND, "weak.pt", "--eps=0", "--min-clean=0.9"]) == 1
    for mistake in ("--eps=0.2", "--attack-images=20", "--norm=l2", "--out=before", "--baseline=."):
        assert main([*gate, "good.pt", mistake]) == 2


def test_the_gate_notices_lost_robustness_alone(capsys):
    brittle, dark = linear.trained(), linear.X.amax(dim=0).flatten() == 0
    brittle[1].weight.data[:2, dark] = 100 * torch.tensor([[1.0], [2.0]])
    torch.save(brittle.state_dict(), "brittle.pt")
    assert main([*COMMAND, "good.pt", "--eps=0.1", "--out=before"]) == 0
    assert main([*COMMAND, "brittle.pt", "--eps=0.1", "--baseline=before"]) == 1
    reason = capsys.readouterr().err
    assert "worst case" in reason and "clean accuracy" not in reason


def test_the_gate_fails_exactly_when_its_interval_is_below_zero(capsys):
    command = [*COMMAND, "good.pt", "--effort=quick"]
    assert main([*command, "--eps=0.2", "--out=before"]) == 0
    record, statuses = json.loads(Path("before/audit.json").read_text()), []
    survived = record["reports"][0]["survived"]
    for lost in range(1, 7):  # McNemar's test first finds a loss at 6 images.
        survived[survived.index(False)] = True
        Path("before/audit.json").write_text(json.dumps(record))
        if lost > 3:
            capsys.readouterr()
            statuses.append(main([*command, "--baseline=before"]))
            (high,) = re.findall(r"worst case at L∞ 0.2 .* to (\S+)\)", capsys.readouterr().out)
            assert statuses[-1] == (float(high) < 0)
    assert statuses == [0, 1, 1]


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_audit_loads_whole(version):
    folder = ROOT / f"tests/data/audit-format-{version}"
    stored = json.loads((folder / "audit.json").read_text())["reports"]
    for record, report in zip(stored, gccs_bench.load_audit(folder), strict=True):
        assert record.items() <= report.to_dict().items()
        assert len(report.adversarial) == len(report.labels)
        report.save("again")
        assert gccs_bench.load_audit("again")[0].to_dict() == report.to_dict()


@pytest.mark.parametrize("text", ["", "[]", '{"format": "gccs-audit", "format_version": 99}'])
def test_a_record_that_cannot_be_read(text):
    Path("audit.json").write_text(text)
    with pytest.raises(ValueError, match=r"damaged|newer"):
        gccs_bench.load_audit(".")


@pytest.mark.parametrize("out", [["--out=resumed"], []])
def test_an_interrupted_audit_goes_on_to_the_same_result(out, monkeypatch, capsys):
    command, finish, stages = [*COMMAND, "good.pt", "--eps=0.1,0.2"], Search.finish, []
    assert main([*command, "--out=unbroken"]) == 0
    expected = capsys.readouterr().out.partition("Wrote")[0]

    def interrupted(search, stage):
        stages.append(stage)
        if len(stages) == 8:
            raise KeyboardInterrupt
        finish(search, stage)

    monkeypatch.setattr(Search, "finish", interrupted)
    assert main(command + out) == 130 and list(Path().glob("**/*[0-9a-f].safetensors"))
    capsys.readouterr()
    assert main(command + out) == 0
    assert stages[8:] == ["restarts", "long", "square"]
    assert capsys.readouterr().out.partition("Wrote")[0].strip() == expected.strip()
    assert not list(Path().glob("**/*[0-9a-f].safetensors"))
    for name in ("audit.json", "examples.safetensors") if out else ():
        assert Path("resumed", name).read_bytes() == Path("unbroken", name).read_bytes()
