"""Print the robustness table. The same as `gccs table`; see --help."""

import sys
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parent.parent
    sys.path += [str(root), str(root / "adapters")]  # For a tree that is not installed.

    from gccs_bench.cli import run

    sys.exit(run(["table", *sys.argv[1:]]))
