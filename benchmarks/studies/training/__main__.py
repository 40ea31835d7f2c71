"""Training by default, the loss on many classes, and hardening, each beside its baselines."""

from pathlib import Path

from ..records import study_parser
from . import ablation, acceptance, defaults, hardening, many_classes
from .bench import Bench

_PARTS = {
    "defaults": defaults,
    "classes": many_classes,
    "hardening": hardening,
    "acceptance": acceptance,
    "ablation": ablation,
}


def main() -> None:
    parser = study_parser(__doc__, "training")
    parser.add_argument("--parts", nargs="*", choices=_PARTS, default=list(_PARTS))
    parser.add_argument("--only", nargs="+", metavar="CASE", help="measure these cases alone")
    parser.add_argument("--afresh", action="store_true", help="first drop these parts' records")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--jobs", type=int, default=1, help="runs at once; their times then mislead"
    )
    parser.add_argument("--cifar10", default="cifar10", help="or an .npz file of it")
    parser.add_argument("--cifar100", default="cifar100", help="likewise")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--work", type=Path, default=Path("runs/training-study"))
    options = vars(parser.parse_args())
    parts, afresh = options.pop("parts"), options.pop("afresh")
    bench = Bench(**options)
    for name in parts:
        if afresh:
            bench.records.forget(part=name)
        _PARTS[name].measure(bench)
    for part in _PARTS.values():
        part.summarise(bench.records)


if __name__ == "__main__":
    main()
