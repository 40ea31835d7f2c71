"""Run the five commands in this folder as macOS and Windows would: spawning, and never forking.

Windows also refuses to delete or replace a mapped file, which Linux shows in /proc/self/maps.
"""

import multiprocessing
import os
import sys
from pathlib import Path

DATA = "--dataset images --device cpu"
ATTACKS = "--effort quick --attack-images 2"
TRAINING = "--epochs 1 --workers 1"
COMMANDS = [
    f"train {DATA} {TRAINING} --defense cross-entropy --out model.safetensors",
    f"audit timm-model {DATA} {ATTACKS} --out audit",
    f"harden timm-model {DATA} {TRAINING} {ATTACKS} --max-clean-drop 1 --out hardened",
    f"table {DATA} {TRAINING} {ATTACKS} --defenses gccs --tuning never --attacks pgd "
    "--curve-images 0 --out table",
    "report table",
]


def watch(event, arguments, faults):
    if event == "os.fork":
        faults.append("a fork")
    if event in ("os.remove", "os.rename", "shutil.rmtree") and Path("/proc/self/maps").exists():
        path = Path(os.fsdecode(arguments[event == "os.rename"])).resolve()
        lines = Path("/proc/self/maps").read_text().splitlines()
        mapped = (Path(line.split(maxsplit=5)[-1]) for line in lines)
        if path.is_relative_to(Path.cwd()) and any(one.is_relative_to(path) for one in mapped):
            faults.append(f"{event} of the mapped {path}")


def main():
    import matplotlib.figure  # noqa: F401
    import scipy.stats  # noqa: F401
    import timm  # noqa: F401

    from gccs_bench.cli import main as gccs
    from gccs_bench.data import image_files

    image_files.MOST_CACHED_BYTES = 0  # Workers start only for images that are not cached.
    multiprocessing.set_start_method("spawn")
    sys.platform = "darwin" if sys.platform == "linux" else sys.platform
    faults = []
    sys.addaudithook(lambda event, arguments: watch(event, arguments, faults))
    for command in COMMANDS:
        assert gccs(command.split()) in (0, command.startswith("harden")), command
        assert not faults and not multiprocessing.active_children(), (command, faults)


if __name__ == "__main__":
    main()
