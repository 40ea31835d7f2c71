"""How often the check of the input stops a right input, and lets a costly mistake through.

Each model is opened from a state dict, on a folder of photographs, as `gccs audit` opens it. Its
input is then set to what it was trained with, or to a mistake, and checked as if nothing had been
stated. The right input is also checked with its normalisation stated. A mistake's cost is measured
with torchvision's transforms, on the audited images and on all.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cache
from itertools import product
from pathlib import Path

import torch

from gccs_bench.auditing.from_files import AuditedModel
from gccs_bench.data.dataset import DataSplits, Split
from gccs_bench.data.loading import load_dataset, sources_of
from gccs_bench.models.files import ModelOptions
from gccs_bench.models.opening import OpenedModel, open_model
from gccs_bench.options.sections import FileFormat

from ..records import Record, Records, print_table, study_parser
from . import subjects
from .subjects import SIDE, Subject

_POOL, _COUNTS = 1500, (60, 120, 500)
_DRAWS_IF_RIGHT, _COSTLY = 3, 0.03


def mistakes(subject: Subject) -> Iterator[Subject]:
    yield replace(subject, resize="crop" if subject.resize == "squash" else "squash")
    for name in ("none", "halves", "imagenet"):
        if name != subject.normalisation:
            yield replace(subject, normalisation=name)


def measure(subject: Subject, data: DataSplits) -> Record:
    pool = data.test.sample(_POOL)
    photographs, checks = subject.photographs(pool), []
    with tempfile.TemporaryDirectory() as scratch:
        weights, root = Path(scratch, "weights.pt"), Path(scratch, "photos")
        model = subject.trained(data)
        torch.save(model.state_dict(), weights)
        for index, label in enumerate(pool.labels.tolist()):
            (root / str(label)).mkdir(parents=True, exist_ok=True)
            photographs[index].save(root / str(label) / f"{index}.png")
        files = load_dataset(str(root), choices=FileFormat(alpha="drop"), purpose="audit")
        places = torch.tensor([int(Path(str(name)).stem) for name in sources_of(files.test, files)])

        @cache
        @torch.no_grad()
        def right_with(given: Subject) -> torch.Tensor:
            outputs = model(given.normalize(data)(given.pixels(photographs)))
            return (outputs.argmax(dim=1) == pool.labels).double()

        unstated = ModelOptions(f"{subjects.__name__}:{subject.network}", image_size=(SIDE, SIDE))
        for given in (subject, *mistakes(subject)):
            options = replace(
                unstated,
                statistics=subjects.statistics(given.normalisation, data),
                file_format=FileFormat(resize=given.resize),
            )
            opened = open_model(str(weights), options, files, torch.device("cpu"))
            cost = right_with(subject) - right_with(given)
            for count, _ in product(_COUNTS, range(_DRAWS_IF_RIGHT if given == subject else 1)):
                rows = torch.randperm(len(files.test))[:count]
                images = files.test[rows]
                check = {
                    "given": [given.resize, given.normalisation],
                    "images": count,
                    "cost": round(float(cost[places[rows]].mean()), 4),
                    "cost_on_all": round(float(cost.mean()), 4),
                    "stopped": is_stopped(opened, unstated, images),
                }
                if given == subject:
                    stated = replace(unstated, statistics=options.statistics)
                    check["stopped_if_stated"] = is_stopped(opened, stated, images)
                checks.append(check)
    return {"accuracy": float(right_with(subject).mean()), "checks": checks}


def is_stopped(opened: OpenedModel, stated: ModelOptions, images: Split) -> bool:
    try:
        AuditedModel.of(replace(opened, options=stated), images).with_checked_input()
    except ValueError as error:
        if "The input looks wrong" not in str(error):
            raise
        return True
    return False


def summarise(records: Records) -> None:
    rows = []
    for (training,), group in records.grouped("training").items():
        checks = [check for record in group for check in record["checks"]]
        for count in (*_COUNTS, "All"):
            chosen = [check for check in checks if count in (check["images"], "All")]
            rows.append({"Models": training, "Test images": count} | error_rates(chosen))
    print_table(rows)


def error_rates(checks: list[Record]) -> Record:
    right = [check for check in checks if "stopped_if_stated" in check]
    errors = {
        "Right inputs stopped": [check["stopped"] for check in right],
        "With the normalisation stated": [check["stopped_if_stated"] for check in right],
        "Costly mistakes let through": [
            not check["stopped"] for check in checks if check["cost"] >= _COSTLY
        ],
        f"By their cost on {_POOL:,} images": [
            not check["stopped"] for check in checks if check["cost_on_all"] >= _COSTLY
        ],
    }
    return {
        name: f"{sum(found)} of {len(found)} ({sum(found) / max(1, len(found)):.1%})"
        for name, found in errors.items()
    }


def main() -> None:
    parser = study_parser(__doc__, "input-check")
    parser.add_argument("--cifar10", default="cifar10", help="or an .npz file of it")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()

    @cache
    def read(name: str) -> DataSplits:
        return load_dataset(options.cifar10 if name == "cifar10" else name, options.data_dir)

    for seed in range(options.seeds):
        for subject in subjects.subjects(seed):
            options.records.once(
                asdict(subject), lambda subject: measure(subject, read(subject.dataset)), subject
            )
    summarise(options.records)


if __name__ == "__main__":
    main()
