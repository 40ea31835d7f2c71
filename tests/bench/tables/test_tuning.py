from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from gccs_bench.auditing.api import audit_as_it_is
from gccs_bench.cli import main
from gccs_bench.defenses import parts
from gccs_bench.measures import WarningRecord
from gccs_bench.options.sections import TuningPlan
from gccs_bench.tables import tuning as tuning_module
from gccs_bench.tables.records import Trial, Tuning
from support import csv_in, results_in

pytestmark = pytest.mark.usefixtures("in_tmp", "short_search")

QUICK = ["table", "--epochs=3", "--attacks=", "--attack-images=20", "--curve-images=0"]
QUICK += ["--train-images=400", "--batch-size=32", "--eps=0.05", "--effort=quick"]
QUICK += ["--trial-repeats=1", "--out=out"]


@pytest.fixture
def optimizers(monkeypatch):
    """Every AdamW that is built, with its first learning rate."""
    built = []

    class Watched(torch.optim.AdamW):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            built.append(self)

    monkeypatch.setattr("gccs_bench.training.optimizers.AdamW", Watched)
    return built


def used(optimizer):
    steps = int(next(iter(optimizer.state.values()))["step"])
    return optimizer.defaults["weight_decay"], optimizer.defaults["lr"], steps


@pytest.mark.slow
def test_every_row_gets_the_same_decays_rates_trials_and_steps(optimizers):
    rows = "cross-entropy,gccs:fine-tuned,gce=0.5"
    assert main([*QUICK, f"--defenses={rows}", "--decay-factors=1,8,64", "--tune-for-clean"]) == 0
    results = results_in("out")
    recorded = []
    for run in results["runs"]:
        tuning = results["tuning"][run["row"]]
        first, second, third = (tuning["trials"][at : at + 3] for at in (0, 3, 6))
        assert [trial["weight_decay"] for trial in first] == [0.05, 0.4, 3.2]
        assert [trial["learning_rate"] for trial in second] == [0.001, 0.004, 0.008]
        assert len(tuning["trials"]) == 12 and len({t["weight_decay"] for t in second}) == 1
        knob = "setting" if run["row"].startswith("gccs") else "learning_rate"
        assert len({t[knob] for t in third} - {t[knob] for t in first + second}) == 3
        assert (run["weight_decay"], run["learning_rate"]) == (
            tuning["weight_decay"],
            tuning["learning_rate"],
        )
        steps = 13 * (2 if "fine-tuned" in run["row"] else 3)
        recorded += [
            (one["weight_decay"], one["learning_rate"], steps) for one in (run, *tuning["trials"])
        ]
    assert sorted(map(used, optimizers)) == sorted(recorded)


def test_short_trials_are_declared(optimizers):
    assert main([*QUICK, "--defenses=gccs", "--tune=setting", "--trial-length=1/3"]) == 0
    assert [used(optimizer)[2] for optimizer in optimizers] == [13] * 4 + [39]
    assert "trial-length 0.333" in Path("out/table.md").read_text()


def test_a_given_decay_is_kept_and_declared(capsys):
    assert (
        main([*QUICK, "--defenses=cross-entropy=4,gce", "--decay-factors=1,2", "--tune=decay"]) == 0
    )
    results = results_in("out")
    assert results["runs"][0]["weight_decay"] == 0.2 and list(results["tuning"]) == ["gce"]
    assert "Cross-entropy: its weight decay was given" in capsys.readouterr().out


@pytest.mark.slow
def test_tuning_never_reads_the_test_images(digits):
    x, y = (part.numpy() for part in digits.train.sample(400).tensors())
    tunings = []
    unseen, labels = (part.numpy() for part in digits.test.sample(50).tensors())
    for name, x_test in (("real", unseen), ("inverted", 1 - unseen)):
        np.savez("data.npz", x_train=x, y_train=y, x_test=x_test, y_test=labels)
        options = ["--dataset=data.npz", "--defenses=jacobian", "--tune=setting", "--device=cpu"]
        assert main([*QUICK, *options, f"--out={name}"]) == 0
        tunings.append(results_in(name)["tuning"]["jacobian"])
    assert tunings[0] == tunings[1]
    scores = {one["setting"]: one["clean"] / 4 + one["worst_case"] for one in tunings[0]["trials"]}
    assert scores[tunings[0]["pick"]] == max(scores.values()) > min(scores.values())


def test_tuning_is_in_the_tables_norm():
    options = ["--defenses=gccs", "--decay-factors=1", "--tune=decay", "--norm=l2", "--eps=0.3"]
    assert main([*QUICK, *options]) == 0
    # At L∞ 0.3, no image would be left.
    assert results_in("out")["tuning"]["gccs"]["trials"][0]["worst_case"] > 0.3


@pytest.mark.parametrize("second_audit_breaks_all", [False, True])
def test_a_warned_trial_is_attacked_harder_and_judged_by_that(monkeypatch, second_audit_breaks_all):
    """The first audit of the most robust trial is given a warning."""
    options = [*QUICK, "--defenses=gccs", "--tune=decay", "--decay-factors=1,64", "--tune-only"]
    assert main([*options, "--out=plain"]) == 0
    plain = results_in("plain")["tuning"]["gccs"]
    best = [one["weight_decay"] for one in plain["trials"]].index(plain["weight_decay"])
    firsts, seconds = [], []

    def watched(model, x, y, **given):
        report = audit_as_it_is(model, x, y, **given)
        if given["effort"] == "quick":
            firsts.append(report)
            warnings = [WarningRecord("flat margins", "")] if len(firsts) == best + 1 else []
            return replace(report, warnings=warnings)
        seconds.append((given["effort"], len(x)))
        return replace(
            report, survived=torch.full_like(report.survived, not second_audit_breaks_all)
        )

    monkeypatch.setattr(tuning_module, "audit_as_it_is", watched)
    assert main(options) == 0
    tuning = results_in("out")["tuning"]["gccs"]
    assert seconds == [("standard", firsts[best].survived.sum())]
    assert (tuning["trials"][best]["worst_case"] == 0) == second_audit_breaks_all
    assert (tuning["weight_decay"] == plain["weight_decay"]) != second_audit_breaks_all


@pytest.mark.slow
def test_every_row_tries_where_the_others_ended():
    rows = "--defenses=cross-entropy,gccs"
    assert main([*QUICK, rows, "--decay-factors=1,16,64", "--tune-for-clean", "--tune-only"]) == 0
    tunings = results_in("out")["tuning"].values()
    ends = {(one["learning_rate"], one["weight_decay"]) for one in tunings}
    for tuning in tunings:
        assert ends <= {(one["learning_rate"], one["weight_decay"]) for one in tuning["trials"]}
    assert len({tuning["clean_floor"] for tuning in tunings}) == 1


@pytest.mark.slow
def test_a_table_does_not_depend_on_the_order_in_which_its_rows_joined():
    command = [*QUICK, "--tune=decay,shared", "--decay-factors=1,64", "--tune-for-clean"]
    assert main([*command, "--defenses=mmc"]) == main([*command, "--defenses=gccs"]) == 0
    assert main([*command, "--defenses=gccs,mmc", "--out=together"]) == 0
    apart, together = results_in("out"), results_in("together")
    assert apart["tuning"] == together["tuning"]
    assert sorted(csv_in("out"), key=str) == sorted(csv_in("together"), key=str)


@pytest.mark.parametrize(
    ("images", "repeats", "validated"),
    [(200, 4, 200), (1347, 2, 500), (2000, 1, 500), (50_000, 1, 5000)],
)
def test_few_images_are_validated_on_several_splits(images, repeats, validated):
    plan = TuningPlan(trial_repeats=tuning_module.usual_repeats(TuningPlan(), images))
    assert plan.trial_repeats == repeats
    assert repeats * images * tuning_module.validation_share(plan, images) == pytest.approx(
        validated
    )


def test_the_command_takes_that_default():
    command = [word for word in QUICK if "repeats" not in word]
    options = ["--tune=decay", "--decay-factors=1", "--tune-for-clean", "--tune-only"]
    assert main([*command, "--defenses=gccs", *options]) == 0
    assert results_in("out")["protocol"]["settings"]["trial_repeats"] == 4


@pytest.mark.figures
@pytest.mark.slow
def test_every_adversary_tunes_its_eps_and_the_test_images_wait(capsys, monkeypatch):
    radii, ball = [], parts.Ball

    def watched(x, eps, norm):
        if eps < 0.1:  # Not the probe that fingerprints a loss.
            radii.append(eps)
        return ball(x, eps, norm)

    monkeypatch.setattr(parts, "Ball", watched)
    options = ["--defenses=pgd-at,trades,gccs+pgd-at", "--tune=eps", "--train-attack-steps=1"]
    command = [*QUICK, *options]
    assert main([*command, "--tune-only"]) == 0
    assert radii[::39] == pytest.approx([0.0375, 0.05, 0.0625, 0.075] * 3)
    before = results_in("out")
    assert not before["runs"]
    assert "validation accuracy" in capsys.readouterr().out and main(["report", "out"]) == 0

    radii.clear()
    assert main(command) == 0
    assert results_in("out")["tuning"] == before["tuning"]
    picks = [0.05 * tuning["eps_factor"] for tuning in before["tuning"].values()]
    assert sorted(radii[-3 * 39 :: 39]) == pytest.approx(sorted(picks))
    page = Path("out/report.html").read_text()
    assert "Robust against clean accuracy" in page and Path("out/trials.pdf").exists()


def test_gains_can_be_over_any_row(capsys):
    command = [flag for flag in QUICK if flag != "--trial-repeats=1"]
    command += ["--defenses=gccs,mmc", "--tuning=never"]
    assert main([*command, "--gain-over=gce"]) == 2
    assert main([*command, "--gain-over=mmc"]) == 0
    ours, theirs = csv_in("out")
    gap = float(ours["worst_case"]) - float(theirs["worst_case"])
    assert float(ours["worst_case_gain"]) == pytest.approx(gap) and not theirs["worst_case_gain"]
    assert "Gain on mmc" in Path("out/table.md").read_text()


@pytest.mark.slow
def test_repeats_are_averaged_over_different_validation_images(monkeypatch):
    audited = []

    def watched(model, x, y, **options):
        audited.append((x, replace(audit_as_it_is(model, x, y, **options), warnings=[])))
        return audited[-1][1]

    monkeypatch.setattr(tuning_module, "audit_as_it_is", watched)
    options = ["--tune=decay", "--decay-factors=1", "--trial-repeats=3", "--balanced"]
    assert main([*QUICK, "--defenses=gccs", *options, "--tune-only"]) == 0
    (only,) = results_in("out")["tuning"]["gccs"]["trials"]
    images, reports = zip(*audited, strict=True)
    assert len(reports) == 3 and len(torch.cat(images).unique(dim=0)) == sum(map(len, images))
    expected = np.mean([(one.balanced_clean, one.balanced_robust) for one in reports], axis=0)
    assert (only["clean"], only["worst_case"]) == pytest.approx(expected, abs=2e-4)


@pytest.mark.slow
def test_tuning_for_clean_accuracy_attacks_no_trial(monkeypatch, capsys):
    monkeypatch.delattr(tuning_module, "audit_as_it_is")
    options = [
        "--tune=decay,eps",
        "--decay-factors=1,1000",
        "--trial-repeats=2",
        "--tune-for-clean",
    ]
    command = [*QUICK, "--defenses=pgd-at", "--train-attack-steps=1", *options]
    assert main([*command, "--tune-only"]) == 0
    assert "Worst case" not in capsys.readouterr().out
    tuning = results_in("out")["tuning"]["pgd-at"]
    best = max(tuning["trials"], key=lambda one: one["clean"])
    assert all(tuning[knob] == best[knob] for knob in ("weight_decay", "eps_factor"))
    assert {one["worst_case"] for one in tuning["trials"]} == {None}

    assert main(command) == 0 and csv_in("out")[0]["worst_case"]
    assert "no trial was attacked" in Path("out/report.html").read_text()
    assert main(command[:-1]) == 2


@pytest.mark.parametrize(
    ("best", "ends"),
    [(0, ["weight decay"]), (1, []), (2, ["weight decay"]), (3, ["setting"]), (4, ["setting"])],
)
def test_a_pick_at_an_end_of_either_grid_is_starred(best, ends):
    knobs = [(5, 1), (5, 2), (5, 4), (1, 2), (9, 2)]
    trials = [Trial(setting, decay, 0.1, 1, 1) for setting, decay in knobs]
    assert Tuning(*knobs[best], 0.1, trials).at_grid_ends == ends
