"""Can a short trial tell what a weight decay will do in the real run?

Cross-entropy trains for five epochs on 54,000 Fashion-MNIST images, and on 10,000 with the decay
or the learning rate left alone or multiplied by the ratio of the steps.
"""

from itertools import product
from pathlib import Path

import torch

from gccs_bench import audit
from gccs_bench.data import Dataset, load_dataset
from gccs_bench.defenses import BASELINE, Defense
from gccs_bench.experiment import OPTIMIZERS, Training
from gccs_bench.training import VALIDATION_SHARE, Trainer, fastest_precision

from .records import Record, print_table, study_parser

_EPS, _SHORT_IMAGES, _AUDITED, _FACTORS = 8 / 255, 10_000, 500, (1, 16, 64, 256)
_REAL, _SHORT = "real run", "short"
_SCALED_DECAY, _SCALED_RATE = "short, decay scaled", "short, rate scaled"


def measure(data: Dataset, factor: float, run: str) -> Record:
    device = torch.device("cpu")
    images, held = data.train.hold_out(VALIDATION_SHARE)
    ratio = len(images) / _SHORT_IMAGES
    rate, decay = OPTIMIZERS["adamw"]
    setup = Training(
        epochs=5,
        learning_rate=rate * (ratio if run == _SCALED_RATE else 1),
        weight_decay=decay * factor * (ratio if run == _SCALED_DECAY else 1),
        precision=fastest_precision(device),
    )
    trainer = Trainer(data, setup, device)
    images = images if run == _REAL else images.sample(_SHORT_IMAGES)
    model = trainer.fit(Defense.parse(BASELINE), seed=0, images=images)[0]
    report = audit(model, *held.sample(_AUDITED).tensors(), eps=_EPS)
    return {"precision": setup.precision, "clean": report.clean, "worst_case": report.robust}


def main() -> None:
    parser = study_parser(__doc__, "trial-length")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    options = parser.parse_args()
    data = load_dataset("fashion-mnist", options.data_dir)
    for factor, run in product(_FACTORS, (_REAL, _SHORT, _SCALED_DECAY, _SCALED_RATE)):
        options.records.once({"factor": factor, "run": run}, measure, data, factor, run)
    print_table(
        {"decay ×": factor}
        | {one["run"]: f"{100 * one['clean']:.1f} / {100 * one['worst_case']:.1f}" for one in runs}
        for (factor,), runs in options.records.grouped("factor").items()
    )


if __name__ == "__main__":
    main()
