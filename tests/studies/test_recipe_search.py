from collections import Counter
from dataclasses import asdict

import pytest
import torch

from gccs_bench import audit
from gccs_bench.results import Outcomes
from studies.recipe.candidates import Candidate
from studies.recipe.comparison import methods
from studies.recipe.equal_time import fit, untrained
from studies.recipe.report import RECIPE, SLOW_RECIPE, plot, summarise
from studies.recipe.trials import ranked, short_attack
from studies.records import Records
from studies.sources import EPS


@pytest.mark.parametrize("dataset", EPS)
def test_the_shipped_loss_is_the_one_that_won_the_trials(dataset, trained, images):
    shipped, model, values = methods(dataset)[RECIPE], trained("gccs"), []
    for candidate in (shipped, Candidate(**asdict(shipped))):
        torch.manual_seed(0)
        values.append(candidate.loss(0.1)(model, *images).item())
    assert values[0] == pytest.approx(values[1], rel=1e-5)


@pytest.mark.parametrize("dataset", EPS)
def test_no_rival_had_fewer_trials_than_the_recipe(dataset):
    counts = Counter(Candidate.parse(record["trial"]).family for record in ranked(dataset))
    assert min(counts["pgd-at"], counts["trades"], counts["single-step"]) >= counts["recipe"] > 0


@pytest.mark.parametrize(
    ("trial", "passes"),
    [("cross-entropy", 40), ("pgd-at steps=3", 20 * 4), ("pgd-at steps=3 warm=0.5", 20 + 10 * 4)],
)
def test_a_dearer_method_gets_fewer_steps(digits, trial, passes):
    candidate, seen = Candidate.parse(f"{trial} batch=20"), []
    model = untrained(digits, candidate, 0)
    model.register_forward_hook(lambda *_: seen.append(1))
    cost = 2 if candidate.family == "pgd-at" else 1
    fit(model, candidate, digits.train.sample(200), 0.1, 0, budget=4, cost=cost)
    assert len(seen) == passes


def test_the_slow_recipe_takes_its_steps(trained, images):
    slow, model, seen = methods("fashion-mnist")[SLOW_RECIPE], trained("gccs"), []
    with model.register_forward_hook(lambda *_: seen.append(1)):
        slow.loss(0.1)(model, *images)
    assert len(seen) == slow.steps + 1 > 2


@pytest.mark.parametrize("family", ["recipe", "single-step"])
def test_a_trial_is_not_charged_for_steps_it_cannot_take(family):
    with pytest.raises(ValueError, match="one attack step"):
        Candidate.parse(f"{family} steps=3").loss(0.1)


def test_the_short_attack_finds_most_of_what_the_audit_finds(digits, trained):
    model = trained("pgd-at")
    report = audit(model, *digits.test.tensors(), eps=0.1)
    assert report.robust < report.clean - 0.1
    found = (report.clean - short_attack(model, digits.test, 0.1)) / (report.clean - report.robust)
    # The share is 0.82 to 0.93 over six seeds, and a CPU's rounding moves it as a seed does.
    assert 0.7 < found < 1.05


def test_the_summary_pairs_runs_by_seed(tmp_path, capsys):
    records = Records(tmp_path / "runs.jsonl")
    for method, seed, standing in [(RECIPE, 1, 70), (RECIPE, 0, 50), ("Rival", 0, 45)]:
        outcomes = {"clean": torch.arange(100) < 80, "worst_case": torch.arange(100) < standing}
        run = {"dataset": "cifar10", "kind": "run", "method": method, "budget": 6, "seed": seed}
        packed = {name: Outcomes.of(bits) for name, bits in outcomes.items()}
        records.once(run, dict, packed | {"epochs": 3, "warnings": ["masked"] * seed})
    summarise(records)
    printed = capsys.readouterr().out
    assert f"| {RECIPE} | 6 | 3.0 | 2 | 80.0 | 60.0 |" in printed
    assert "| +5.0 (" in printed
    assert f"{RECIPE}, seed 1: masked" in printed
    plot(records, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
