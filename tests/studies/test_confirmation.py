import tomllib

import pytest

from gccs_bench.cli import main
from gccs_bench.results import CLEAN, WORST_CASE, read_results
from studies.records import RESULTS, Records
from studies.regimes.confirmation import finished, flags, folder_of
from studies.regimes.leads import gccs_row, lead, plot
from support import ROOT, csv_in, results_in

DATASETS = ("fashion-mnist", "cifar10")
RECORDS = Records(RESULTS / "confirmation.jsonl")


def config_of(dataset):
    return tomllib.loads((ROOT / f"benchmarks/regimes/confirmation-{dataset}.toml").read_text())


@pytest.mark.parametrize("dataset", DATASETS)
def test_each_row_has_the_decay_and_rate_that_validation_picked(dataset):
    config, picks = config_of(dataset), results_in(RESULTS / f"regimes/scarce-{dataset}")["tuning"]
    for row in config["defenses"]:
        pick = picks[row.partition("=")[0]]
        given = config[row]["weight-decay"], config[row]["learning-rate"]
        assert given == pytest.approx((pick["weight_decay"], pick["learning_rate"]))


def test_another_size_runs(tmp_path):
    small = "--dataset=digits --hold-out=20 --epochs=1 --precision=fp32 --seeds=1 --steps=1"
    small += " --decay-factors=8"
    small += f" --attack-images=2 --effort=quick --out={tmp_path}"
    assert main(["table", *flags("cifar10", 500), *small.split()]) == 0
    assert [row["row"] for row in csv_in(tmp_path)] == [
        "trades",
        "mmc+pgd-at=1",
        "gccs+pgd-at=0.75",
    ]
    assert results_in(tmp_path)["protocol"]["data"]["train_images"] == 500


@pytest.mark.parametrize("dataset", DATASETS)
@pytest.mark.parametrize("column", [CLEAN, WORST_CASE])
def test_a_lead_is_the_difference_of_the_counts(dataset, column):
    results = read_results(folder_of(RECORDS, dataset, 1000) / "results.json")
    ours, theirs = gccs_row(config_of(dataset)["defenses"]), results.gain_over
    signs = {ours: 1, theirs: -1}
    total = sum(signs.get(run.row, 0) * run.outcomes[column].accuracy for run in results.runs)
    expected = total / config_of(dataset)["seeds"]
    assert lead(results, ours, theirs, column).difference == pytest.approx(expected)


def test_the_plot_has_every_size_and_rival(tmp_path):
    plot(finished(RECORDS), tmp_path / "leads.svg")
    drawn = (tmp_path / "leads.svg").read_text()
    for text in ("500", "1,000", "5,000", "over PGD-AT", "over TRADES", "over MMC + PGD-AT"):
        assert f"<!-- {text} -->" in drawn
