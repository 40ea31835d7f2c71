"""Draw the README's picture: three digits' outputs under cross-entropy and under GCCS."""

import argparse
import math
from pathlib import Path

import matplotlib
import torch
from matplotlib.figure import Figure

from gccs_bench.data import Dataset, load_dataset
from gccs_bench.defenses import BASELINE, Defense
from gccs_bench.experiment import Training
from gccs_bench.report import STYLE, encoded
from gccs_bench.training import Trainer, outputs

# Three outputs, seen along (1, 1, 1): the direction that changes no decision.
_ANGLES = math.pi / 2 + 2 * math.pi / 3 * torch.arange(3)
_AXES = math.sqrt(2 / 3) * torch.stack([_ANGLES.cos(), _ANGLES.sin()], dim=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("docs/gccs.png"))
    out, digits = parser.parse_args().out, load_dataset("digits")
    train, test = (split[split.labels < 3] for split in (digits.train, digits.test))
    data = Dataset("three digits", train, test, digits.class_names[:3])
    trainer = Trainer(data, Training(epochs=40, batch_size=64), torch.device("cpu"))
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(7, 3.5), layout="constrained")
        for panel, name in zip(figure.subplots(1, 2), (BASELINE, "gccs"), strict=True):
            defense = Defense.parse(name)
            model = trainer.fit(defense, seed=0)[0]
            points = outputs(model, test) @ _AXES
            reach = 1.15 * float(points.abs().max())
            for wall in -2 * reach * _AXES:
                panel.plot([0, wall[0]], [0, wall[1]], color="0.6", linewidth=1)
            panel.scatter(*points.T, s=9, c=[f"C{label}" for label in test.labels.tolist()])
            if defense.is_gccs:
                panel.plot(*(model.simplex.centres() @ _AXES).T, "k+", markersize=9)
            panel.set(title=defense.title, xlim=(-reach, reach), ylim=(-reach, reach), aspect=1)
            panel.set_axis_off()
    out.write_bytes(encoded(figure, out.suffix[1:]))


if __name__ == "__main__":
    main()
