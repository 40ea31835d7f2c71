"""`gccs train` with no optional flags, beside tuned cross-entropy and a linear probe."""

from itertools import product
from typing import Any

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from gccs_bench.data.dataset import Split
from gccs_bench.data.feed import correct, outputs
from gccs_bench.defenses.defense import BASELINE, Defense
from gccs_bench.models.networks import build_network
from gccs_bench.tables.records import Outcomes
from gccs_bench.training.trainer import Trainer
from gccs_plugin._support.pipelines import own_preprocessing

from ..records import Record, Records, lead, percent, print_table
from .bench import Bench, trainer_for

MODELS = {
    "resnet18": "resnet18.a1_in1k",
    "convnext": "convnext_atto.d2_in1k",
    "vit": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "small": "small",
}
_SIZES = {
    "resnet18": (100, 500, 2000),
    "convnext": (500,),
    "vit": (500,),
    "small": (100, 500, 2000),
}
_PART, _PROBE = "defaults", "linear probe"
# Cross-entropy's trials have these factors on the default rate, and its usual random head.
_TRIALS = tuple({"rate": rate, "solved_head": False} for rate in (0.33, 1, 3))
_PROBE_PENALTIES = (1e-3, 1e-2, 1e-1, 1, 10)


def measure(bench: Bench) -> None:
    cases = [f"{model}-{count}" for model in _SIZES for count in _SIZES[model]]
    cases = list(filter(bench.wants, cases))
    for case in cases:
        bench.photographs("cifar10", int(case.split("-")[1]))
    first = [_key(case, "gccs", seed) for case, seed in product(cases, range(bench.seeds))]
    first += [_key(case, BASELINE, 0, trial) for case in cases for trial in _TRIALS]
    bench.run(_run, [*first, *(_key(case, _PROBE, 0) for case in cases)])
    tuned = [(case, _best_trial(bench.records, case)) for case in cases]
    seeds = range(1, bench.seeds)
    bench.run(_run, (_key(case, BASELINE, seed, trial) for case, trial in tuned for seed in seeds))


def _key(case: str, loss: str, seed: int, trial: Record | None = None) -> Record:
    return {"part": _PART, "case": case, "loss": loss, "seed": seed, "trial": trial or {}}


def _best_trial(records: Records, case: str) -> Record:
    trials = records.read(part=_PART, case=case, loss=BASELINE, seed=0)
    return max(trials, key=lambda one: one["validation"])["trial"]


def _run(bench: Bench, key: Record) -> Record:
    name, count = key["case"].split("-")
    dataset, validation, _ = bench.photographs("cifar10", int(count))
    flags: dict[str, Any] = {"dataset": dataset, "validation_set": validation}
    flags |= {"model": MODELS[name], "pretrained": name != "small"} | key["trial"]
    factor = flags.pop("rate", 1)
    trainer = trainer_for(**flags)
    assert trainer.data.validation is not None
    if key["loss"] == _PROBE:
        return _probe(trainer, trainer.data.validation)
    rate = factor * trainer.setup.learning_rate
    defense = Defense.parse(key["loss"]).configured({"learning_rate": rate})
    model = trainer.fit(defense, key["seed"])[0]
    return {
        "schedule": str(trainer.schedule(defense)),
        "validation": Outcomes.of(correct(model, trainer.data.validation)).accuracy,
        "test": Outcomes.of(correct(model, trainer.data.test)),
    }


def _probe(trainer: Trainer, validation: Split) -> Record:
    """Logistic regression on the frozen network's features, or else on the pixels."""
    data, encoder = trainer.data, torch.nn.Sequential(torch.nn.Flatten())
    if trainer.setup.pretrained:
        network = build_network(trainer.setup.model, data.shape, 0, pretrained=True)
        steps = own_preprocessing(network, data.shape)
        assert steps is not None
        encoder = torch.nn.Sequential(steps.layer(), network).to(trainer.device)
    train, held, test = (outputs(encoder, one) for one in (data.train, validation, data.test))
    scaler = StandardScaler().fit(train)

    def right(probe: LogisticRegression, features: Tensor, images: Split) -> Outcomes:
        return Outcomes.of(torch.tensor(probe.predict(scaler.transform(features))) == images.labels)

    probes = (LogisticRegression(C=penalty, max_iter=300) for penalty in _PROBE_PENALTIES)
    fitted = (probe.fit(scaler.transform(train), data.train.labels) for probe in probes)
    best = max(fitted, key=lambda probe: right(probe, held, validation).accuracy)
    return {"test": right(best, test, data.test)}


def summarise(records: Records) -> None:
    rows = []
    for (case,), runs in sorted(records.grouped("case", part=_PART).items()):
        ours, probe = ([run for run in runs if run["loss"] == loss] for loss in ("gccs", _PROBE))
        if not probe:  # It comes after the trials, so the case is unfinished.
            continue
        trial = _best_trial(records, case)
        tuned = [run for run in runs if run["loss"] == BASELINE and run["trial"] == trial]
        rows.append(
            {
                "case": case,
                "seeds": len(ours),
                "default": f"{percent(ours, 'test'):.1f}",
                "tuned cross-entropy": f"{percent(tuned, 'test'):.1f}",
                "lead": lead(ours, tuned, "test"),
                "linear probe": f"{percent(probe, 'test'):.1f}",
                "selected": str(trial),
                "default schedule": ours[0]["schedule"],
            }
        )
    print_table(rows)
