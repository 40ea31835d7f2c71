"""Tune every row on digits, and store the picks that keep the default table quick."""

import shlex
import tempfile
from pathlib import Path

from gccs_bench.cli import main
from gccs_bench.results import read_results, to_json
from gccs_bench.table import STORED_PICKS, StoredPicks

_ROWS = "all,gccs-robust,label-smoothing,balanced-softmax,gce"
ARGUMENTS = ["table", "--defenses", _ROWS, "--tuning", "always", "--curve-images", "0"]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        if status := main([*ARGUMENTS, "--out", folder]):
            raise SystemExit(status)
        results = read_results(Path(folder) / "results.json")
    command, protocol = shlex.join(["gccs", *ARGUMENTS]), results.protocol
    stored = StoredPicks(command, protocol.data, protocol.training, protocol.tuning, results.tuning)
    STORED_PICKS.write_text(to_json(stored, indent=1) + "\n")
