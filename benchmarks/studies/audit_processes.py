"""How much faster `gccs audit` is with several processes than with one.

It audits a published, adversarially trained ResNet-20 on CIFAR-10, first in one process and then
under torchrun. Each process has one device: one thread of the CPU, or one GPU. Run it on an idle
machine. With the defaults it takes about five minutes on two cores.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from gccs_bench import AuditReport, load_audit
from gccs_bench.data.loading import load_dataset

from .records import Record, print_table, study_parser

_NETWORK = "benchmarks.studies.audit.resnet20:resnet20"
_EPS = "8/255"


def write_images(dataset: str, count: int, path: Path) -> None:
    """Save the first test images by themselves, so that no run reads the whole data set."""
    x, y = load_dataset(dataset).test[:count].tensors()
    np.savez(path, x_test=(255 * x).round().byte().numpy(), y_test=y.numpy())


def measure(options: argparse.Namespace, processes: int, images: Path) -> Record:
    """Time the whole command, and the part of it after the model and the data are open."""
    out = images.with_name(f"audit-{processes}")
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
    command = [sys.executable, *(launcher if processes > 1 else []), "-m", "gccs_bench", "audit"]
    command += [str(options.weights), f"--model={_NETWORK}", "--mean=0", "--std=1"]
    command += [f"--dataset={images}", f"--attack-images={options.images}", f"--eps={_EPS}"]
    command += [f"--effort={options.effort}", f"--device={options.device}", f"--out={out}"]
    began, used = time.perf_counter(), os.times().children_user
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdout is not None
        process.stdout.readline()  # The command first prints what it has opened.
        opened = time.perf_counter()
        process.stdout.read()
    ended = time.perf_counter()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    (report,) = load_audit(out)
    assert isinstance(report, AuditReport)
    return {
        "seconds": round(ended - began, 1),
        "seconds_once_open": round(ended - opened, 1),
        "processor_seconds": round(os.times().children_user - used, 1),
        "robust_images": report.survived.nonzero().flatten().tolist(),
    }


def main() -> None:
    parser = study_parser(__doc__, "audit-processes")
    parser.add_argument("--weights", type=Path, help="the file of the published ResNet-20")
    parser.add_argument("--dataset", default="cifar10", help="or an .npz file of CIFAR-10")
    parser.add_argument("--images", type=int, default=3000)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--effort", default="standard")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    key = {name: getattr(options, name) for name in ("images", "effort", "device")}
    counts = (1, options.processes)
    if missing := [count for count in counts if not options.records.read(**key, processes=count)]:
        if options.weights is None:
            parser.error("The records lack this measurement, so it needs --weights.")
        with tempfile.TemporaryDirectory() as folder:
            write_images(options.dataset, options.images, images := Path(folder, "images.npz"))
            for count in missing:
                options.records.once(key | {"processes": count}, measure, options, count, images)
    runs = [options.records.read(**key, processes=count)[0] for count in counts]
    alone = runs[0]
    print_table(
        {
            "Processes": run["processes"],
            "Seconds": run["seconds"],
            "Speed-up": round(alone["seconds"] / run["seconds"], 2),
            "Seconds once open": run["seconds_once_open"],
            "Speed-up once open": round(alone["seconds_once_open"] / run["seconds_once_open"], 2),
            "Robust images": len(run["robust_images"]),
            "Images that differ": len({*run["robust_images"]} ^ {*alone["robust_images"]}),
        }
        for run in runs
    )


if __name__ == "__main__":
    main()
