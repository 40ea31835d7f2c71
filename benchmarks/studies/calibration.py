"""A calibrated GCCS model beside a cross-entropy model with temperature scaling.

Both train on nine tenths of the training images, calibrate on the rest and are measured on the
test images. Finished runs are kept in --out, and the summary covers all of them.
"""

from itertools import product
from pathlib import Path
from statistics import mean

import torch
from scipy.optimize import minimize_scalar
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from gccs_bench.data.dataset import DataSplits, Split
from gccs_bench.data.feed import outputs
from gccs_bench.data.loading import load_dataset
from gccs_bench.options.sections import Training
from gccs_bench.training.trainer import VALIDATION_SHARE
from gccs_plugin import GCCSClassifier

from .models import trained
from .records import Record, Records, print_table, study_parser

EPOCHS = {"fashion-mnist": 5, "cifar10": 6}
_BINS, _BATCH_SIZE = 15, 250
_COVERAGES = (50, 80, 90, 95, 100)

# Probabilities for the test images, and named scores for them followed by the foreign images.
Answers = tuple[Tensor, dict[str, Tensor]]


def gccs_answers(model: GCCSClassifier, held: Split, test: Split, foreign: Split) -> Answers:
    model.calibrate(held.batches(_BATCH_SIZE))
    batches = [x for split in (test, foreign) for x, _ in split.batches(_BATCH_SIZE)]
    probabilities = torch.cat([model.predict_proba(x) for x in batches])
    scores = {"ood_score": torch.cat([model.ood_score(x) for x in batches])}
    return probabilities[: len(test)], scores | {"max_softmax": -probabilities.amax(dim=1)}


def baseline_answers(model: nn.Module, held: Split, test: Split, foreign: Split) -> Answers:
    known = outputs(model, held).double()
    temperature = minimize_scalar(
        lambda t: nn.functional.cross_entropy(known / t, held.labels).item(), bounds=(0.05, 20)
    ).x
    z = torch.cat([outputs(model, test), outputs(model, foreign)]).double()
    probabilities = (z / temperature).softmax(dim=1)
    # ood_score's idea is not particular to GCCS, so the baseline gets it too, with fitted centres.
    cells = [known[known.argmax(dim=1) == label] for label in range(z.shape[1])]
    centres = torch.stack([cell.mean(dim=0) for cell in cells])
    radii = torch.stack([cell.var(dim=0).sum().sqrt() for cell in cells])
    predicted = z.argmax(dim=1)
    return probabilities[: len(test)], {
        "ood_score": (z - centres[predicted]).norm(dim=1) / radii[predicted],
        "max_softmax": -probabilities.amax(dim=1),
        "energy": -z.logsumexp(dim=1),
    }


def measures(probabilities: Tensor, scores: dict[str, Tensor], labels: Tensor) -> dict[str, float]:
    """In percent, apart from the negative log-likelihood."""
    confidence, predicted = probabilities.double().max(dim=1)
    order = confidence.argsort(descending=True, stable=True)
    confidence, right = confidence[order], (predicted == labels).double()[order]
    gaps = [part.sum().abs() for part in (confidence - right).tensor_split(_BINS)]
    risks = (1 - right).cumsum(dim=0) / torch.arange(1, len(right) + 1)
    shares = {"calibration_error": sum(gaps) / len(right), "aurc": risks.mean()}
    shares |= {f"risk_at_{at}": risks[len(risks) * at // 100 - 1] for at in _COVERAGES}
    for name, score in scores.items():
        shares[f"auroc_{name}"] = roc_auc_score(torch.arange(len(score)) >= len(labels), score)
    likelihood = nn.functional.nll_loss(probabilities.log(), labels)
    percents = {name: round(100 * float(share), 2) for name, share in shares.items()}
    return percents | {"nll": round(likelihood.item(), 4)}


def measure(run: Record, data: DataSplits, foreign: Split, models: Path) -> Record:
    rest, held = data.train.hold_out(VALIDATION_SHARE)
    setup = Training(epochs=EPOCHS[run["dataset"]])
    path = models / "{dataset}-{defense}-{seed}.safetensors".format(**run)
    model = trained(path, data, setup, run["defense"], run["seed"], rest)
    if isinstance(model, GCCSClassifier):
        answers = gccs_answers(model, held, data.test, foreign)
    else:
        answers = baseline_answers(model, held, data.test, foreign)
    return {"measures": measures(*answers, data.test.labels)}


def summarise(records: Records) -> None:
    print_table(
        {"dataset": dataset, "defense": defense, "seeds": len(runs)}
        | {
            name: f"{mean(run['measures'][name] for run in runs):.2f}"
            for name in runs[0]["measures"]
        }
        for (dataset, defense), runs in records.grouped("dataset", "defense").items()
    )


def main() -> None:
    parser = study_parser(__doc__, "calibration")
    parser.add_argument("--cifar10", default="cifar10", help="or an .npz file of it")
    parser.add_argument("--cifar100", default="cifar100", help="or an .npz file of it")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--models", type=Path, default=Path("runs/calibration-models"))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    pairs = [("fashion-mnist", "mnist"), (options.cifar10, options.cifar100)]
    for name, sources in zip(EPOCHS, pairs, strict=True):
        for seed, defense in product(range(options.seeds), ("cross-entropy", "gccs")):
            run = {"dataset": name, "defense": defense, "seed": seed}
            if not options.records.read(**run):
                data, foreign = (load_dataset(source, options.data_dir) for source in sources)
                options.records.once(run, measure, run, data, foreign.test, options.models)
    summarise(options.records)


if __name__ == "__main__":
    main()
