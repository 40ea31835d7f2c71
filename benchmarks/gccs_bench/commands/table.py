"""The command `gccs table`, which trains and attacks defenses and prints their table."""

from ..options.commands import Experiment
from ..tables.pipeline import run_table
from ..workers import joined_workers


def run(options: Experiment, command_line: str) -> str:
    with joined_workers(options.timeout) as workers:
        report = run_table(options, command_line, workers)
    return str(report) if workers.is_main else ""
