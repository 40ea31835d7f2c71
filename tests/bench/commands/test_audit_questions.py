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
    gate = [*COMMAND, "good.pt", "--norm=l2", "--effort=quick"]
    assert main([*gate, "--min-robust=0.1"]) == 2
    assert main([*gate, "--min-robust=0.1", "--baseline=out"]) == 2
    assert main([*gate, "--baseline=out"]) == 0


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


@pytest.mark.parametrize("flags", [[], ["--classes=0,1,2,3,4,5,6,7,8,9"]])
def test_an_abstention_is_minus_one_in_the_table_of_images(flags):
    Path("cautious.py").write_text(
        "import linear, support\n"
        "def choose(z):\n"
        "    return z.argmax(1).where(z.softmax(1).amax(1) > 0.5, -1)\n"
        "def load():\n"
        "    return support.Then(linear.trained(), choose)\n"
    )
    command = ["audit", "cautious:load", "--dataset=data.npz", "--mean=0", "--std=1", *flags]
    assert main([*command, "--eps=0", "--out=out"]) == 0
    sure, said = linear.trained()(linear.X).softmax(1).max(1)
    expected = said.where(sure > 0.5, -1).tolist()
    assert [int(line["prediction"].lstrip("'")) for line in lines_of("out")] == expected
    assert -1 in expected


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
    assert "robust accuracy" in reason and "clean accuracy" not in reason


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
            (high,) = re.findall(
                r"robust accuracy at L∞ 0.2 .* to (\S+)\)", capsys.readouterr().out
            )
            assert statuses[-1] == (float(high) < 0)
    assert statuses == [0, 1, 1]


def test_the_gate_sees_a_regression_in_a_model_that_is_already_at_zero(capsys):
    # A weight on a pixel that is always black changes no clean output, and shrinks the distances.
    dark = linear.X.amax(dim=0).flatten() == 0
    for name, weight in {"brittle.pt": 200, "worse.pt": 400}.items():
        model = linear.trained()
        model[1].weight.data[:2, dark] = weight * torch.tensor([[1.0], [2.0]])
        model[1].weight.data[0, dark.nonzero()[0]] = 20 * weight
        torch.save(model.state_dict(), name)
    command = [*COMMAND, "--effort=standard"]
    assert main([*command, "brittle.pt", "--out=before"]) == 0
    assert gccs_bench.load_audit("before")[0].robust == 0
    assert "compare models by the median smallest" in capsys.readouterr().out
    assert main([*command, "brittle.pt", "--baseline=before", "--seed=1"]) == 0
    assert main([*command, "good.pt", "--baseline=before"]) == 0
    for budget in ([], ["--eps=8/255"]):
        capsys.readouterr()
        assert main([*command, "worse.pt", "--baseline=before", *budget]) == 1
        (loss,) = re.findall(
            r"failed: the smallest perturbations are (\S+)%", capsys.readouterr().err
        )
        assert float(loss) == pytest.approx(50, abs=2)

    assert main([*command, "brittle.pt", "--eps=8/255", "--out=blind"]) == 0
    assert "without --eps" in capsys.readouterr().out
    assert main([*command, "worse.pt", "--baseline=blind"]) == 0
    assert "no robust accuracy to lose" in capsys.readouterr().out


def audits_in(folder):
    records = [*Path(folder).glob("*.json"), *Path(folder).glob("*/audit.json")]
    pages = [*Path(folder).glob("audit.html"), *Path(folder).glob("*/audit.html")]
    assert {page.with_suffix(".json") for page in pages} <= set(records)
    return {record.relative_to(folder).as_posix() for record in records}


@pytest.mark.parametrize("flags", [[], ["--overwrite"], ["--overwrite", "without receipts"]])
def test_a_folder_holds_only_its_latest_audit_of_one_model_or_several(flags):
    shutil.copy("good.pt", "twin.pt")
    assert main([*COMMAND, "good.pt", "--eps=0", "--out=out/3-mine"]) == 0
    one = {"audit.json"}
    two = {"comparison.json", "1-good.pt/audit.json", "2-weak.pt/audit.json"}
    other_two = {"comparison.json", "1-weak.pt/audit.json", "2-twin.pt/audit.json"}
    runs = [("good.pt", one), ("good.pt weak.pt", two), ("weak.pt twin.pt", other_two)]
    for models, expected in [*runs, ("weak.pt", one)]:
        if "without receipts" in flags:
            shutil.rmtree("out/.written", ignore_errors=True)
        assert main([*COMMAND, *models.split(), "--eps=0", "--out=out", *flags[:1]]) == 0
        assert audits_in("out") == expected | {"3-mine/audit.json"}
    if flags == ["--overwrite"]:
        assert not Path("out/earlier").exists()
    else:
        assert [audits_in(f"out/earlier/{n}") for n in "123"] == [one, two, other_two]


def test_saving_from_python_replaces_a_comparison():
    assert main([*COMMAND, "good.pt", "weak.pt", "--eps=0", "--out=out"]) == 0
    gccs_bench.load_audit("out/1-good.pt")[0].save("out")
    assert audits_in("out") == {"audit.json"} and "comparison.json" in audits_in("out/earlier/1")


def test_a_comparison_loses_neither_an_edited_page_nor_a_baseline():
    several = [*COMMAND, "good.pt", "weak.pt", "--eps=0", "--out=out"]
    assert main([*COMMAND, "good.pt", "--eps=0", "--out=out"]) == 0
    Path("out/audit.html").write_text("edited")
    assert main(several) == 2
    assert main([*several, "--overwrite"]) == 0
    assert Path("out/earlier/1/audit.html").read_text() == "edited"
    assert main([*COMMAND, "good.pt", "--baseline=out/1-good.pt", "--out=out", "--overwrite"]) == 2


@pytest.mark.parametrize(
    "flags",
    [
        "--overwrite",
        "--eps=0 --attacks=autoattack",
        "--eps=0 --surrogate=linear:trained",
        "--data-dir=here",
        "--dataset=digits --alpha=drop",
    ],
)
def test_a_flag_that_would_have_no_effect_is_refused(flags, capsys):
    assert main([*COMMAND, "good.pt", *flags.split()]) == 2
    assert "would have no effect" in capsys.readouterr().err


def test_no_file_of_a_comparison_holds_an_absolute_path(in_tmp):
    save_images("photos", linear.X, linear.Y)
    save_images("seen", linear.X[:20], linear.Y[:20])
    Path("classes.txt").write_text("\n".join("0123456789"))
    files = {"dataset": "photos", "trained-on": "seen", "classes": "classes.txt", "out": "out"}
    flags = [f"--{flag}={in_tmp / name}" for flag, name in files.items()]
    models = [str(in_tmp / name) for name in ("good.pt", "weak.pt")]
    assert main([*COMMAND, *models, "--eps=0.1", "--effort=quick", *flags]) == 0
    for path in Path("out").rglob("*"):
        assert in_tmp.name not in path.as_posix()
        assert path.is_dir() or in_tmp.name.encode() not in path.read_bytes(), path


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

    def interrupted(search, stage, *more):
        stages.append(stage)
        if len(stages) == 8:
            raise KeyboardInterrupt
        finish(search, stage, *more)

    monkeypatch.setattr(Search, "finish", interrupted)
    assert main(command + out) == 130 and list(Path().glob("**/*[0-9a-f].safetensors"))
    capsys.readouterr()
    assert main(command + out) == 0
    assert stages[8:] == ["square", "long", "square"]
    assert capsys.readouterr().out.partition("Wrote")[0].strip() == expected.strip()
    assert not list(Path().glob("**/*[0-9a-f].safetensors"))
    for name in ("audit.json", "examples.safetensors") if out else ():
        assert Path("resumed", name).read_bytes() == Path("unbroken", name).read_bytes()
