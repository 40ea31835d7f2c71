"""`table`, and what it returns."""

import inspect
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..experiment import Experiment, read_options
from ..preparation import chosen_kernels
from ..public_paths import public_argument
from ..report import table_records, terminal_table
from ..results import Results
from ..workers import Workers, joined_workers
from ._runner import run_table
from ._table import Table


@dataclass(frozen=True)
class TableReport:
    """A finished table. Printed, it is what `gccs table` prints.

    Attributes:
        folder: Where `results.json`, the report and the checkpoints are.
    """

    folder: Path
    _results: Results = field(repr=False)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """For each row and budget, the columns of `table.csv`. Accuracies are fractions."""
        return table_records(self._results)

    def __str__(self) -> str:
        return terminal_table(self._results, self.folder)


def table(**arguments: Any) -> TableReport:
    """Tune, train and attack each defense, and write the report, as `gccs table` does.

    The arguments are named like the flags, with underscores: `attack_images=200`. A list may be a
    Python list, and `seeds=3` is a count. `options` holds what a config file's tables do, as in
    `options={"pgd-at": {"steps": 3}}`. Bad input raises `ValueError`.
    """
    written = (f"{name}={public_argument(value)!r}" for name, value in arguments.items())
    call = f"gccs_bench.table({', '.join(written)})"
    experiment = read_options(Experiment, arguments)
    with joined_workers(experiment.timeout) as workers:
        return run_experiment(experiment, call, workers)


# For help() and editors, which would otherwise show only **arguments.
table.__signature__ = inspect.signature(table).replace(  # type: ignore[attr-defined]
    parameters=[
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
        for name in Experiment.model_fields
    ]
)


def run_experiment(experiment: Experiment, command: str, workers: Workers) -> TableReport:
    """`command` is recorded as the way to repeat it."""
    with chosen_kernels(experiment.deterministic):
        return TableReport(*run_table(Table.of(experiment), command, workers))
