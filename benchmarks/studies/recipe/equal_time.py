"""Training in which every method gets the same time, and cheaper ones therefore more steps."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from gccs_bench.data import Dataset, Split
from gccs_bench.defenses import BASELINE, Defense
from gccs_bench.training import Schedule, Setup, Trainer, train

from .candidates import Candidate


def untrained(data: Dataset, candidate: Candidate, seed: int) -> nn.Module:
    trainer = Trainer(data, Setup("small", Schedule(1), eps=0), torch.device("cpu"))
    return trainer.untrained(Defense.parse("gccs" if candidate.small_head else BASELINE), seed)


def fit(
    model: nn.Module,
    candidate: Candidate,
    images: Split,
    eps: float,
    seed: int,
    *,
    budget: float,
    cost: float,
) -> nn.Module:
    """`budget` is the time and `cost` that of one epoch, both in epochs of plain training."""
    warm_epochs = budget * candidate.warm
    epochs = warm_epochs + (budget - warm_epochs) / cost
    per_epoch = math.ceil(len(images) / candidate.batch)
    steps, done = epochs * per_epoch, 0
    averaged = None
    if candidate.average:
        update = get_ema_multi_avg_fn(max(0, 1 - 1 / (candidate.average * steps)))
        averaged = AveragedModel(model, multi_avg_fn=update, use_buffers=True)

    def loss(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        nonlocal done
        done += 1
        if averaged:
            averaged.update_parameters(model)
        if done <= warm_epochs * per_epoch:
            return cross_entropy(model(x), y)
        grown = min(1, done / (candidate.ramp * steps)) if candidate.ramp else 1
        return candidate.loss(eps * grown)(model, x, y)

    schedule = Schedule(epochs, candidate.batch, "adamw", candidate.rate, candidate.decay)
    train(model, loss, images, schedule, seed)
    return averaged.module.eval() if averaged else model
