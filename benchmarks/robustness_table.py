"""Print the robustness table. The same as `gccs table`; see --help."""

import sys

from gccs_bench.cli import main

if __name__ == "__main__":
    sys.exit(main(["table", *sys.argv[1:]]))
