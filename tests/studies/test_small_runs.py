"""The studies of the default adversary and of when GCCS wins."""

import pytest

from studies import default_adversary, when_to_use
from studies.records import Records


def test_the_search_never_sees_test_images(tmp_path, monkeypatch):
    """Trials are scored the opposite way on test images, and must not be chosen by that."""

    def measure(_case, _sources, trial):
        merit = 10 * (trial.learning_rate == 0.008) + (trial.setting == 3)
        return {"accuracy": {"correct": merit if trial.seed >= 3 else -merit}}

    monkeypatch.setattr(when_to_use, "measure", measure)
    records, case = Records(tmp_path / "runs.jsonl"), when_to_use.Imbalance("case", "none")
    when_to_use.run_method(records, case, None, "gccs", seeds=3)
    assert len(records.read(images="validation")) == 7  # The grid, and one rate past it.
    final = [
        (run["seed"], run["learning_rate"], run["setting"]) for run in records.read(images="test")
    ]
    assert final == [(seed, 0.008, 3) for seed in range(3)]


@pytest.mark.slow
def test_each_loop_of_the_timing_runs():
    times = default_adversary.measure_time("strided", batch_size=4, batches=1)["milliseconds"]
    assert list(times) == ["torchattacks", "ART", "cross-entropy", "gccs"]
