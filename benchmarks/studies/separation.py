"""How well GCCS and cross-entropy separate the classes, with the picture of three of them."""

import math
from dataclasses import asdict
from itertools import product
from pathlib import Path
from statistics import mean

import matplotlib
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.metrics import silhouette_score
from torch import Tensor

from gccs_bench.data.dataset import DataSplits
from gccs_bench.data.feed import outputs
from gccs_bench.data.loading import load_dataset
from gccs_bench.defenses.defense import BASELINE, Defense
from gccs_bench.devices import chosen_device, device_name
from gccs_bench.options.sections import Training
from gccs_bench.rendering.pages import STYLE, encoded
from gccs_bench.tables.evaluation import describe_outputs
from gccs_bench.tables.records import Outcomes
from gccs_bench.training.defaults import fastest_precision
from gccs_bench.training.trainer import Trainer
from gccs_plugin.adversarial.ascent import competing_outputs

from .records import Record, Records, lead, percent, print_table, study_parser

_LOSSES = BASELINE, "gccs"
_TITLES = {"mnist": "MNIST", "cifar10": "CIFAR-10"}
_TRAINING = {
    "mnist": Training(epochs=2, augmentation="none"),
    "cifar10": Training(epochs=4, augmentation="none"),
}
# Classes that are often taken for one another.
_DRAWN = {"mnist": {4: "4", 7: "7", 9: "9"}, "cifar10": {2: "bird", 3: "cat", 5: "dog"}}
_POINTS, _SILHOUETTE_IMAGES = 200, 5000
# Three outputs, seen along (1, 1, 1): the direction that changes no decision.
_ANGLES = math.pi / 2 + 2 * math.pi / 3 * torch.arange(3)
_AXES = math.sqrt(2 / 3) * torch.stack([_ANGLES.cos(), _ANGLES.sin()], dim=1)


def separation(z: Tensor, y: Tensor) -> dict[str, float]:
    """Three measures that do not depend on the outputs' scale. Higher is better in each."""
    margins = z.gather(1, y[:, None]).squeeze(1) - competing_outputs(z, y).amax(dim=1)
    level = (z - z.mean(dim=1, keepdim=True))[:_SILHOUETTE_IMAGES]
    return {
        "variance ratio": describe_outputs(z, y, None).separability or math.nan,
        "silhouette": float(silhouette_score(level, y[:_SILHOUETTE_IMAGES])),
        "margin over its spread": float(margins.mean() / margins.std()),
    }


def measure(data: DataSplits, key: Record) -> Record:
    device, defense = chosen_device(None), Defense.parse(key["loss"])
    setup = _TRAINING[key["dataset"]].but(precision=fastest_precision(device))
    model = Trainer(data, setup, device).fit(defense, key["seed"])[0]
    z, y = outputs(model, data.test), data.test.labels
    record = {"test": Outcomes.of(z.argmax(dim=1) == y), "separation": separation(z, y)}
    if defense.is_gccs and (fit := describe_outputs(z, y, model.simplex).gaussian):
        record["gaussian"] = asdict(fit)
    if key["seed"] == 0:
        drawn = list(_DRAWN[key["dataset"]])
        points = [z[y == label][:_POINTS, drawn] @ _AXES for label in drawn]
        record["points"] = [one.double().round(decimals=2).tolist() for one in points]
    return record | {"device": device_name(device)}


def summarise(records: Records) -> None:
    rows = []
    for (dataset, loss), runs in sorted(records.grouped("dataset", "loss").items()):
        row = {"data": dataset, "loss": loss, "accuracy": f"{percent(runs, 'test'):.2f}"}
        if loss != BASELINE:
            row["lead"] = lead(runs, records.read(dataset=dataset, loss=BASELINE), "test")
        for kind in ("separation", "gaussian"):
            for name in runs[0].get(kind, ()):
                values = [run[kind][name] for run in runs]
                row[name] = f"{mean(values):.3g} ({min(values):.3g} to {max(values):.3g})"
        rows.append(row)
    print_table(rows)


def picture(records: Records) -> bytes:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(11, 3.1), layout="constrained")
        for panel, key in zip(figure.subplots(1, 4), product(_TITLES, _LOSSES), strict=True):
            _draw(panel, records.read(dataset=key[0], loss=key[1], seed=0)[0])
    return encoded(figure, "png")


def _draw(panel: Axes, run: Record) -> None:
    points, names = torch.tensor(run["points"]), _DRAWN[run["dataset"]].values()
    reach = 1.05 * float(points.abs().max())
    for wall in -2 * reach * _AXES:
        panel.plot([0, wall[0]], [0, wall[1]], color="0.6", linewidth=1)
    for own, name in zip(points, names, strict=True):
        panel.scatter(own[:, 0], own[:, 1], s=5, alpha=0.7, label=name)
    title = f"{_TITLES[run['dataset']]}: {Defense.parse(run['loss']).title}"
    panel.set(title=title, xlim=(-reach, reach), ylim=(-reach, reach), aspect=1)
    panel.legend(loc="upper left", frameon=False, handletextpad=0)
    panel.set_axis_off()


def main() -> None:
    parser = study_parser(__doc__, "separation")
    parser.add_argument("--cifar10", default="cifar10", help="or an .npz file of it")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--picture", type=Path, default=Path("docs/separation.png"))
    options = parser.parse_args()
    for name, source in (("mnist", "mnist"), ("cifar10", options.cifar10)):
        keys = product(range(options.seeds), _LOSSES)
        for key in ({"dataset": name, "seed": seed, "loss": loss} for seed, loss in keys):
            if not options.records.read(**key):
                options.records.once(key, measure, load_dataset(source, options.data_dir), key)
    summarise(options.records)
    options.picture.write_bytes(picture(options.records))


if __name__ == "__main__":
    main()
