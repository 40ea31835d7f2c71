"""Tune every row on digits, and store the picks that keep the default table quick."""

import json
import shlex
import tempfile
from pathlib import Path

from gccs_bench._results import read_results
from gccs_bench._table._tuning import STORED_PICKS
from gccs_bench.cli import main

ARGUMENTS = ["table", "--defenses", "all", "--tuning", "always", "--curve-images", "0"]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        if status := main([*ARGUMENTS, "--out", folder]):
            raise SystemExit(status)
        results = read_results(Path(folder) / "results.json")
    stored = {
        "command": shlex.join(["gccs", *ARGUMENTS]),
        "protocol": {key: results["protocol"][key] for key in ("data", "training")},
        "tuning": results["tuning"],
    }
    STORED_PICKS.write_text(json.dumps(stored, indent=1) + "\n")
