import tomllib

import pytest

from gccs_bench.cli import main
from gccs_bench.results import CLEAN, WORST_CASE, read_results
from studies.records import RESULTS, Records
from studies.regimes.confirmation import folder_of, lead
from support import ROOT, csv_in

DATASETS = ("fashion-mnist", "cifar10")
RECORDS = Records(RESULTS / "confirmation.jsonl")


def config_of(dataset):
    return tomllib.loads((ROOT / f"benchmarks/regimes/confirmation-{dataset}.toml").read_text())


@pytest.mark.parametrize("dataset", DATASETS)
def test_the_config_runs(dataset, tmp_path):
    small = "--dataset=digits --hold-out=20 --epochs=1 --precision=fp32 --seeds=1 --steps=1"
    small += f" --train-images=100 --attack-images=2 --effort=quick --out={tmp_path}"
    config = ROOT / f"benchmarks/regimes/confirmation-{dataset}.toml"
    assert main(["table", f"--config={config}", *small.split()]) == 0
    assert [row["row"] for row in csv_in(tmp_path)] == config_of(dataset)["defenses"]


@pytest.mark.parametrize("dataset", DATASETS)
@pytest.mark.parametrize("column", [CLEAN, WORST_CASE])
def test_a_lead_is_the_difference_of_the_counts(dataset, column):
    results = read_results(folder_of(RECORDS, dataset) / "results.json")
    ours, theirs = config_of(dataset)["defenses"][-1], results.gain_over
    signs = {ours: 1, theirs: -1}
    total = sum(signs.get(run.row, 0) * run.outcomes[column].accuracy for run in results.runs)
    expected = total / config_of(dataset)["seeds"]
    assert lead(results, ours, theirs, column).difference == pytest.approx(expected)
