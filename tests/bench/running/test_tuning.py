from pathlib import Path

import numpy as np
import pytest
import torch
from gccs_bench.table import _tuning

from gccs_bench import audit, load
from gccs_bench.cli import main
from gccs_bench.defenses import _parts
from gccs_bench.report._trade_off import at_least
from gccs_bench.results import Trial, Tuning
from support import csv_in, results_in

pytestmark = pytest.mark.usefixtures("in_tmp", "short_search")

QUICK = ["table", "--epochs=3", "--attacks=", "--attack-images=20", "--curve-images=0"]
QUICK += ["--train-images=400", "--batch-size=32", "--eps=0.05", "--effort=quick", "--out=out"]


@pytest.fixture
def optimizers(monkeypatch):
    """Every AdamW that is built, with its first learning rate."""
    built = []

    class Watched(torch.optim.AdamW):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            built.append(self)

    monkeypatch.setattr(torch.optim, "AdamW", Watched)
    return built


def used(optimizer):
    steps = int(next(iter(optimizer.state.values()))["step"])
    return optimizer.defaults["weight_decay"], optimizer.defaults["lr"], steps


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
        assert len(tuning["trials"]) == 9 and len({t["weight_decay"] for t in second}) == 1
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


def test_short_trials_are_declared(optimizers, capsys):
    assert (
        main(
            [*QUICK, "--defenses=gccs", "--decay-factors=1", "--tune=setting", "--trial-length=1/3"]
        )
        == 0
    )
    assert [used(optimizer)[2] for optimizer in optimizers] == [13] * 4 + [39]
    assert "33% of the steps" in " ".join(capsys.readouterr().out.split())


def test_a_given_decay_is_kept_and_declared(capsys):
    assert (
        main([*QUICK, "--defenses=cross-entropy=4,gce", "--decay-factors=1,2", "--tune=decay"]) == 0
    )
    results = results_in("out")
    assert results["runs"][0]["weight_decay"] == 0.2 and list(results["tuning"]) == ["gce"]
    assert "Cross-entropy: its weight decay was given" in capsys.readouterr().out


def test_tuning_never_reads_the_test_images(digits):
    x, y = (part.numpy() for part in digits.train.sample(400).tensors())
    tunings = []
    for name, x_test in (("real", x[:50]), ("blank", 0 * x[:50])):
        np.savez("data.npz", x_train=x, y_train=y, x_test=x_test, y_test=y[:50])
        options = ["--dataset=data.npz", "--defenses=jacobian", "--tune=setting", "--device=cpu"]
        assert main([*QUICK, *options, f"--out={name}"]) == 0
        tunings.append(results_in(name)["tuning"]["jacobian"])
    assert tunings[0] == tunings[1]
    scores = {one["setting"]: one["clean"] + one["worst_case"] for one in tunings[0]["trials"]}
    assert scores[tunings[0]["pick"]] == max(scores.values()) > min(scores.values())


def test_tuning_is_in_the_tables_norm():
    options = ["--defenses=gccs", "--decay-factors=1", "--tune=decay", "--norm=l2", "--eps=0.3"]
    assert main([*QUICK, *options]) == 0
    # At L∞ 0.3, no image would be left.
    assert results_in("out")["tuning"]["gccs"]["trials"][0]["worst_case"] > 0.3


def test_a_saturated_model_is_not_picked(digits):
    Path("run.toml").write_text("[gccs]\ngrid = [7, 60, 80, 100]\n")
    options = [
        "--defenses=gccs",
        "--tune=setting",
        "--epochs=12",
        "--learning-rate=0.02",
        "--config=run.toml",
    ]
    assert main([*QUICK, *options]) == 0
    results = results_in("out")
    saturated = [t["setting"] for t in results["tuning"]["gccs"]["trials"] if t["warnings"]]
    assert saturated == [60, 80, 100] and results["tuning"]["gccs"]["pick"] == 7
    model = load(f"out/{results['runs'][0]['checkpoint']}")
    assert not audit(model, *digits.test.sample(50).tensors(), eps=0.05).warnings


@pytest.mark.figures
def test_every_adversary_tunes_its_eps_and_the_test_images_wait(capsys, monkeypatch):
    radii, ball = [], _parts.Ball
    monkeypatch.setattr(
        _parts, "Ball", lambda x, eps, norm: radii.append(eps) or ball(x, eps, norm)
    )
    options = ["--defenses=pgd-at,trades,gccs+pgd-at", "--tune=eps", "--train-attack-steps=1"]
    command = [*QUICK, *options]
    assert main([*command, "--tune-only"]) == 0
    assert radii[::39] == pytest.approx([0.0375, 0.05, 0.0625, 0.075] * 3)
    before = results_in("out")
    assert not before["runs"] and Path("out/trade-off.pdf").exists()
    assert "validation accuracy" in capsys.readouterr().out and main(["report", "out"]) == 0

    radii.clear()
    assert main(command) == 0
    assert results_in("out")["tuning"] == before["tuning"]
    picks = [0.05 * tuning["eps_factor"] for tuning in before["tuning"].values()]
    assert radii[::39] == pytest.approx(picks)
    page = Path("out/report.html").read_text()
    assert "Worst case against clean accuracy" in page and Path("out/trials.pdf").exists()


def test_gains_can_be_over_any_row(capsys):
    command = [*QUICK, "--defenses=gccs,mmc", "--tuning=never"]
    assert main([*command, "--gain-over=gce"]) == 2
    assert main([*command, "--gain-over=mmc"]) == 0
    ours, theirs = csv_in("out")
    gap = float(ours["worst_case"]) - float(theirs["worst_case"])
    assert float(ours["worst_case_gain"]) == pytest.approx(gap) and not theirs["worst_case_gain"]
    assert "Gain on mmc" in Path("out/table.md").read_text()


@pytest.mark.parametrize(("clean", "worst"), [(0.8, 0.4), (0.9, 0.3), (0.5, 0.5), (0.95, None)])
def test_a_curve_is_read_at_one_clean_accuracy(clean, worst):
    curve = [(0.9, 0.3), (0.8, 0.1), (0.7, 0.5)]
    assert at_least(clean, curve) == pytest.approx(worst)


def test_repeats_are_averaged_over_different_validation_images(monkeypatch):
    audited = []

    def watched(model, x, y, **options):
        audited.append((x, audit(model, x, y, **options)))
        return audited[-1][1]

    monkeypatch.setattr(_tuning, "audit", watched)
    options = ["--tune=decay", "--decay-factors=1", "--trial-repeats=3", "--balanced"]
    assert main([*QUICK, "--defenses=gccs", *options, "--tune-only"]) == 0
    (only,) = results_in("out")["tuning"]["gccs"]["trials"]
    images, reports = zip(*audited, strict=True)
    assert len(reports) == 3 and len(torch.cat(images).unique(dim=0)) == sum(map(len, images))
    expected = np.mean([(one.balanced_clean, one.balanced_robust) for one in reports], axis=0)
    assert (only["clean"], only["worst_case"]) == pytest.approx(expected, abs=2e-4)


def test_tuning_for_clean_accuracy_attacks_no_trial(monkeypatch, capsys):
    monkeypatch.delattr(_tuning, "audit")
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


def test_a_folder_keeps_the_stages_that_it_began_with():
    command = [*QUICK[:-1], "--decay-factors=1", "--tune-only"]
    assert main([*command, "--defenses=gccs", "--tune=decay,setting"]) == 0
    assert main([*command, "--defenses=mmc"]) == 0
    (folder,) = Path("runs").iterdir()
    assert [len(one["trials"]) for one in results_in(folder)["tuning"].values()] == [4, 4]


def trial(setting, score, decay=1.0, **doubts):
    return Trial(setting, decay, 0.1, score, score, **doubts)


def test_the_order_of_preference():
    sound, warned = trial(1, 0.5), trial(2, 0.9, warnings=["saturated softmax: "])
    collapsed = trial(3, 0.95, collapsed="it nearly always predicts one class")
    assert Tuning.best_of([collapsed, warned, sound, trial(4, 0.4)]).pick == 1
    assert Tuning.best_of([collapsed, warned]).pick == 2
    figures = [(0.99, 0.1), (0.95, 0.3), (0.96, 0.2), (0.8, 0.6)]
    assert Tuning.best_of([Trial(at, 1, 1, *pair) for at, pair in enumerate(figures)]).pick == 1


@pytest.mark.parametrize(
    ("best", "ends"),
    [(0, ["weight decay"]), (1, []), (2, ["weight decay"]), (3, ["setting"]), (4, ["setting"])],
)
def test_a_pick_at_an_end_of_either_grid_is_starred(best, ends):
    knobs = [(5, 1), (5, 2), (5, 4), (1, 2), (9, 2)]
    trials = [trial(setting, at == best, decay) for at, (setting, decay) in enumerate(knobs)]
    assert Tuning.best_of(trials).at_grid_ends == ends
