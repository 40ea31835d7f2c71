"""Three cases in which GCCS may win, each against its strongest plain rivals.

Every method of a case gets the same search on validation images, with a seed of its own. It tries
three learning rates with each value of the method's second setting, and goes on past those rates
while the best is at an end. The best trial is trained with each of the other seeds, and scored on
test images.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import timm
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from gccs_bench.data.dataset import Split
from gccs_bench.tables.records import Outcomes
from gccs_bench.training.loop import measure_batch_norm
from gccs_plugin import GCCSLoss, robust_loss, wrap
from gccs_plugin.adversarial.methods import Criterion
from gccs_plugin.simplex import DEFAULT_MEAN, DEFAULT_STD

from .records import Record, Records, lead, percent, print_table, study_parser
from .small_runs import CLASSES, DataSources, audited, fit, strided_network

_TUNING_SEED = 100
_RATE_FACTOR, _MOST_FURTHER_RATES = 4, 2
_HELD_OUT = 5000  # The last training images, from which the validation images come.


@dataclass(frozen=True)
class Trial:
    method: str
    learning_rate: float
    setting: float | None
    seed: int


@dataclass(frozen=True)
class Case(ABC):
    name: str
    dataset: str

    score = "accuracy"  # The column by which trials are chosen and methods are compared.
    learning_rates = (0.0005, 0.002, 0.008)
    validation_per_class, test_per_class = 100, 300

    @property
    @abstractmethod
    def settings(self) -> Mapping[str, Sequence[float | None]]:
        """The values of each method's second setting."""

    @abstractmethod
    def trained(self, pool: Split, trial: Trial) -> nn.Module:
        """Train a model on images that are drawn from the pool."""

    def scores(self, model: nn.Module, images: Split, *, is_final: bool) -> Record:
        with torch.no_grad():
            right = [model(x).argmax(dim=1) == y for x, y in images.batches(100)]
        return {"accuracy": Outcomes.of(torch.cat(right))}


@dataclass(frozen=True)
class FewImages(Case):
    """Fine-tune a pretrained network on CIFAR-10 at 64 pixels, always from a solved head.

    GCCS and one rival start from the ridge solution, and their setting is its scale: the target
    mean. The other rival starts from logistic regression, and its setting is scikit-learn's C.
    """

    network: str
    per_class: int
    steps: int

    learning_rates = (0.00005, 0.0002, 0.0008)
    validation_per_class, test_per_class = 50, 200

    @property
    def settings(self) -> Mapping[str, Sequence[float | None]]:
        return {
            "gccs": (0.5, 2, 7, 30),
            "cross-entropy from ridge regression": (0.5, 2, 7, 30),
            "cross-entropy from logistic regression": (0.0003, 0.003, 0.03, 1),
        }

    def trained(self, pool: Split, trial: Trial) -> nn.Module:
        images = per_class(pool.sample(None, trial.seed), [self.per_class] * CLASSES)
        assert trial.setting is not None
        is_logistic = "logistic" in trial.method
        mean = DEFAULT_MEAN if is_logistic else trial.setting
        backbone = timm.create_model(self.network, pretrained=True)
        wrapped = wrap(
            backbone, CLASSES, target_mean=mean, target_std=DEFAULT_STD * mean / DEFAULT_MEAN
        )
        enlarge = nn.Upsample(size=64, mode="bilinear")
        model = nn.Sequential(enlarge, wrapped).to(memory_format=torch.channels_last)
        x, y = images.tensors()
        # Training will use these images' statistics, so the head is solved under them.
        measure_batch_norm(model, x[torch.randperm(len(x))].split(100))
        if is_logistic:
            _fit_logistic_head(model.eval(), wrapped.get_classifier(), x, y, trial.setting)
        else:
            wrapped.solve_head((enlarge(x), y))
        criterion = wrapped.criterion() if trial.method == "gccs" else cross_entropy
        fit(
            model,
            lambda x, y, _progress: criterion(model(_shifted_and_flipped(x)), y),
            images,
            steps=self.steps,
            batch_size=32,
            learning_rate=trial.learning_rate,
        )
        return model


@dataclass(frozen=True)
class Imbalance(Case):
    """Train on 2,000 images of one class, falling geometrically to 20 of another.

    The seed decides which classes are rare, and the setting is the weight decay. Validation and
    test images are balanced, so accuracy on them is balanced accuracy.
    """

    @property
    def settings(self) -> Mapping[str, Sequence[float | None]]:
        methods = "gccs", "cross-entropy", "weighted cross-entropy", "balanced softmax"
        return dict.fromkeys(methods, (0.3, 3))

    def trained(self, pool: Split, trial: Trial) -> nn.Module:
        counts = (2000 * torch.logspace(0, -2, CLASSES)).round()[torch.randperm(CLASSES)]
        images = per_class(pool.sample(None, trial.seed), counts.long().tolist())
        model = strided_network(images.shape[0], batch_norm=True)
        criteria: dict[str, Criterion] = {
            "gccs": GCCSLoss(),
            "cross-entropy": cross_entropy,
            "weighted cross-entropy": partial(cross_entropy, weight=1 / counts),
            "balanced softmax": lambda z, y: cross_entropy(z + counts.log(), y),
        }
        fit(
            model,
            lambda x, y, _progress: criteria[trial.method](model(x), y),
            images,
            steps=1000,
            batch_size=100,
            learning_rate=trial.learning_rate,
            weight_decay=trial.setting or 0,
        )
        return model


@dataclass(frozen=True)
class LargeBudget(Case):
    """Train with the default adversary and no batch norm. A warm-up takes half of the run."""

    eps: float

    score = "robust"
    validation_per_class, test_per_class = 30, 50

    @property
    def settings(self) -> Mapping[str, Sequence[float | None]]:
        methods = "gccs", "cross-entropy", "cross-entropy with warm-up", "gccs with warm-up"
        return dict.fromkeys(methods, (None,))

    def trained(self, pool: Split, trial: Trial) -> nn.Module:
        model = strided_network(pool.shape[0], batch_norm=False)
        criterion = GCCSLoss() if trial.method.startswith("gccs") else nn.CrossEntropyLoss()

        def loss(x: Tensor, y: Tensor, progress: float) -> Tensor:
            share = min(1, 2 * progress) if trial.method.endswith("warm-up") else 1
            return robust_loss(model, criterion, x, y, eps=share * self.eps)

        fit(model, loss, pool, steps=2000, batch_size=50, learning_rate=trial.learning_rate)
        return model

    def scores(self, model: nn.Module, images: Split, *, is_final: bool) -> Record:
        return audited(model, images, self.eps, "standard" if is_final else "quick")


_MOBILENET, _RESNET = "mobilenetv3_small_100.lamb_in1k", "resnet18.a1_in1k"
CASES = (
    FewImages("100-images", "cifar10", _MOBILENET, per_class=10, steps=40),
    FewImages("500-images", "cifar10", _MOBILENET, per_class=50, steps=80),
    FewImages("100-images-resnet18", "cifar10", _RESNET, per_class=10, steps=40),
    FewImages("500-images-resnet18", "cifar10", _RESNET, per_class=50, steps=80),
    Imbalance("imbalanced-fashion-mnist", "fashion-mnist"),
    Imbalance("imbalanced-cifar10", "cifar10"),
    LargeBudget("mnist-at-0.3", "mnist", eps=0.3),
)


def per_class(images: Split, counts: Sequence[int]) -> Split:
    """Take the first images of each class."""
    rows = [(images.labels == label).nonzero()[:count, 0] for label, count in enumerate(counts)]
    return images[torch.cat(rows)]


@torch.no_grad()
def _fit_logistic_head(model: nn.Module, head: nn.Module, x: Tensor, y: Tensor, c: float) -> None:
    features: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _layer, inputs: features.append(inputs[0])):
        model(x)
    solution = LogisticRegression(C=c, max_iter=1000).fit(features[0].numpy(), y.numpy())
    head.get_parameter("weight").copy_(torch.from_numpy(solution.coef_))
    head.get_parameter("bias").copy_(torch.from_numpy(solution.intercept_))


def _shifted_and_flipped(x: Tensor) -> Tensor:
    (top, left), side = torch.randint(5, (2,)).tolist(), x.shape[-1]
    shifted = pad(x, (2,) * 4, mode="reflect")[..., top : top + side, left : left + side]
    return shifted.where(torch.rand(len(x), 1, 1, 1) < 0.5, shifted.flip(3))


def measure(case: Case, sources: DataSources, trial: Trial) -> Record:
    data = sources.load(case.dataset)
    torch.manual_seed(trial.seed)
    model = case.trained(data.train[:-_HELD_OUT], trial)
    if is_final := trial.seed != _TUNING_SEED:
        images = per_class(data.test, [case.test_per_class] * CLASSES)
    else:
        images = per_class(data.train[-_HELD_OUT:], [case.validation_per_class] * CLASSES)
    return case.scores(model, images, is_final=is_final)


def run_method(records: Records, case: Case, sources: DataSources, method: str, seeds: int) -> None:
    def correct(rate: float, setting: float | None, seed: int = _TUNING_SEED) -> int:
        trial = Trial(method, rate, setting, seed)
        key = {"case": case.name, "images": "validation" if seed == _TUNING_SEED else "test"}
        record = records.once(key | vars(trial), measure, case, sources, trial)
        return record[case.score]["correct"]

    rates: list[float] = list(case.learning_rates)
    rate, setting = max(product(rates, case.settings[method]), key=lambda pair: correct(*pair))
    for _ in range(_MOST_FURTHER_RATES):
        if rate == min(rates):
            rates.append(rate / _RATE_FACTOR)
        elif rate == max(rates):
            rates.append(rate * _RATE_FACTOR)
        rate = max(rates, key=lambda rate: correct(rate, setting))
    for seed in range(seeds):
        correct(rate, setting, seed)


def summarise(records: Records) -> None:
    rows = []
    for case in CASES:
        for (method,), runs in records.grouped("method", case=case.name, images="test").items():
            row = {"case": case.name, "method": method, "seeds": len(runs)}
            row |= {"learning rate": runs[0]["learning_rate"], "setting": runs[0]["setting"]}
            row["accuracy"] = f"{percent(runs, 'clean' if 'clean' in runs[0] else 'accuracy'):.1f}"
            if case.score == "robust":
                row["robust accuracy"] = f"{percent(runs, 'robust'):.1f}"
            if method != "gccs":
                gccs = records.read(case=case.name, images="test", method="gccs")
                row["GCCS's lead"] = lead(gccs, runs, case.score)
            rows.append(row)
    print_table(rows)


def main() -> None:
    parser = study_parser(__doc__, "when-to-use")
    names = [case.name for case in CASES]
    parser.add_argument("--cases", nargs="*", choices=names, default=names, help="none only prints")
    parser.add_argument("--seeds", type=int, default=3)
    DataSources.add_flags(parser)
    options = parser.parse_args()
    sources = DataSources(options.data_dir, options.cifar10)
    for case in (case for case in CASES if case.name in options.cases):
        for method in case.settings:
            run_method(options.records, case, sources, method, options.seeds)
    summarise(options.records)


if __name__ == "__main__":
    main()
