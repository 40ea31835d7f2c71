"""The Python function behind `gccs table`."""

import inspect
from typing import Any

from ..experiment import Experiment, read_options, reload_edited_modules
from ..storage import public_argument
from ..workers import joined_workers
from ._pipeline import TableReport, run_table


def table(**arguments: Any) -> TableReport:
    """Tune, train and attack each defense, and write the report, as `gccs table` does.

    The arguments are named like the flags, with underscores: `attack_images=200`. A list may be a
    Python list, and `seeds=3` is a count. `options` holds what a config file's tables do, as in
    `options={"pgd-at": {"steps": 3}}`. Bad input raises `ValueError`.
    """
    written = (f"{name}={public_argument(value)!r}" for name, value in arguments.items())
    call = f"gccs_bench.table({', '.join(written)})"
    experiment = read_options(Experiment, arguments)
    reload_edited_modules()
    with joined_workers(experiment.timeout) as workers:
        return run_table(experiment, call, workers)


# Without this, help() and editors would show only **arguments.
table.__signature__ = inspect.signature(table).replace(  # type: ignore[attr-defined]
    parameters=[
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
        for name in Experiment.model_fields
    ]
)
