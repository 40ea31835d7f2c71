"""`gccs table`."""

from ..experiment import Experiment
from ..running import run_experiment
from ..workers import joined_workers


def run(options: Experiment, command_line: str) -> str:
    with joined_workers(options.timeout) as workers:
        report = run_experiment(options, command_line, workers)
    return str(report) if workers.is_main else ""
