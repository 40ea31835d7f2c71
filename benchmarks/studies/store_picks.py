"""Tune the rows on digits, and store the searches that keep the default table quick.

Rows are tuned together, so there is one search for the default rows and one for all that are
built in. An interrupted run goes on where it stopped. Under torchrun, it shares out the trials.
"""

import argparse
import shutil
from pathlib import Path

from gccs_bench.options.commands import Experiment
from gccs_bench.options.parsing import read_options
from gccs_bench.tables.pipeline import run_table
from gccs_bench.tables.results_file import RESULTS_RECORD
from gccs_bench.tables.tuning import SHIPPED_FOLDER
from gccs_bench.workers import joined_workers

ROWS = {"default": "slides", "all": "all,gccs-robust,label-smoothing,balanced-softmax,gce"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/shipped"), help="a new folder")
    folder = parser.parse_args().out
    with joined_workers() as workers:
        for name, rows in ROWS.items():
            arguments = {"defenses": rows, "tuning": "always", "tune_only": True, "out": folder}
            command = f"gccs table --defenses {rows} --tuning always --tune-only"
            report = run_table(read_options(Experiment, arguments), command, workers)
            if workers.is_main:
                print(report, flush=True)
                shutil.copy(folder / RESULTS_RECORD.file, SHIPPED_FOLDER / f"digits-{name}.json")


if __name__ == "__main__":
    main()
