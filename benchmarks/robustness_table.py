"""Print the robustness table. The same as `gccs table`; see --help."""

import sys

from gccs_bench.cli import run

if __name__ == "__main__":
    sys.exit(run(["table", *sys.argv[1:]]))
