"""The preset cifar10-fast by the clock, and the audit of its model beside AutoAttack.

It is for a GPU. Any further flags go to `gccs train`, as in --dataset cifar10.npz --cuda-graphs.
"""

import tempfile
import time
from pathlib import Path

import gccs_bench
from gccs_bench.cli import main as gccs
from gccs_bench.data.feed import correct
from gccs_bench.data.loading import load_dataset
from gccs_bench.devices import chosen_device, device_name

from .audit.measuring import Contest, audit_beside_autoattack
from .records import Record, print_table, study_parser

_EPS = 8 / 255


def measure(dataset: str, data_dir: Path, images: int, flags: list[str]) -> Record:
    device, test = chosen_device(None), load_dataset(dataset, data_dir).test
    with tempfile.TemporaryDirectory() as folder:
        out, began = Path(folder, "fast.safetensors"), time.perf_counter()
        given = [f"--dataset={dataset}", f"--out={out}", *flags]
        given += [f"--data-dir={data_dir}"] if dataset == "cifar10" else []
        if gccs(["train", "--preset=cifar10-fast", *given]):
            raise SystemExit("The training failed.")
        seconds, model = time.perf_counter() - began, gccs_bench.load(out).to(device)
    x, y = (one.to(device) for one in test[:images].tensors())
    return {
        "training_seconds": round(seconds),
        "clean": round(100 * float(correct(model, test).double().mean()), 2),
        **audit_beside_autoattack(Contest(model, x, y, "linf", _EPS)),
    }


def main() -> None:
    parser = study_parser(__doc__, "fast-preset")
    parser.add_argument("--dataset", default="cifar10", help="or an .npz file of it")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--images", type=int, default=1000, help="the first so many are attacked")
    options, flags = parser.parse_known_args()
    key = {"device": device_name(chosen_device(None)), "images": options.images, "flags": flags}
    options.records.once(key, measure, options.dataset, options.data_dir, options.images, flags)
    print_table(options.records.read())


if __name__ == "__main__":
    main()
