"""Is the model more accurate with another normalisation, or order of channels or of classes?

An audit of the wrong input is worth nothing, so this runs before any attack. Most alternatives
are ruled out on a few of the images that the model has wrong.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import optimize, stats
from torch import Tensor

from gccs_adapters.guard import seeded
from gccs_plugin.preprocessing.normalize import IMAGENET, Numbers
from gccs_plugin.preprocessing.steps import Preprocessing
from gccs_plugin.torch_guards.weights import is_untrained

from ...measures import WarningRecord
from ..attacks.model import ModelUnderAttack

NORMALISATION, CHANNEL_ORDER, CLASS_ORDER = "normalisation", "channel order", "class order"
EVERYTHING = frozenset({NORMALISATION, CHANNEL_ORDER, CLASS_ORDER})

MOST_CHECKED = 500
_SCREENED, _LEAST_MENDED, _FINALISTS, _ROUND = 12, 0.25, 3, 40
_SIGNIFICANCE = 0.005  # One-sided, and low because there are several alternatives.
_LEAST_ERRORS = 8  # Fewer cannot be significant.
# A weak model gains a little from almost any change of contrast. These hold it to more than that.
_LEAST_GAIN, _LEAST_ERROR_SHARE, _LARGE_GAIN, _LEAST_KAPPA = 0.02, 0.25, 0.15, 0.3
_LEAST_KAPPA_WHEN_FITTED = 0.4
# Confidence and accuracy, as shares of the way from guessing to perfect.
_UNDECIDED, _WEAK, _MISCALIBRATED = 0.2, 0.8, 0.25
_COST_OF_A_CHANGE = 0.02  # Of two alternatives that are about as good, the simpler is reported.
_MOST_FITTED_CLASSES = 1000

_CIFAR10 = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
_MNIST = (0.1307,), (0.3081,)
_HALVES, _CENTRED, _BYTES = ((0.5,), (0.5,)), ((0.5,), (1.0,)), ((0.0,), (1 / 255,))
_CAFFE = Preprocessing((IMAGENET[0][::-1], (1 / 255,) * 3), bgr=True)


@dataclass(frozen=True)
class Alternative:
    preprocessing: Preprocessing
    order: Tensor | None  # For each label, the output that would stand for it.
    changes: tuple[str, ...]
    right: Tensor  # On each image of the sample.


@dataclass(frozen=True)
class InputCheck:
    """`advice` says how to ask for an alternative, and how to state that all is right as it is."""

    preprocessing: Preprocessing  # What the model under attack starts with.
    advice: Callable[[Alternative], tuple[str, str]]
    stated: frozenset[str] = frozenset()  # What the user has said, which is obeyed.
    normalises_itself: bool = False
    likely: Sequence[Preprocessing] = ()  # Besides the usual ones.
    orders: Sequence[Tensor] = ()
    may_use_other_outputs: bool = True  # Whether a label may stand for an output that none does.

    def run(self, model: ModelUnderAttack) -> list[WarningRecord]:
        """It raises where the evidence is against something that the user did not state."""
        sample = _Sample(model, self.preprocessing)
        with seeded(0, model.device):  # A random model's draws stay as they would have been.
            better = self._best(sample)
        if better is None:
            return []
        change, keep = self.advice(better)
        evidence = (
            f"on {len(sample.labels)} images, the model has {sample.right.double().mean():.1%} "
            f"right as it is ({self.preprocessing}), but {better.right.double().mean():.1%} with "
            f"another {' and '.join(better.changes)}"
        )
        if self.stated.issuperset(better.changes):
            return [WarningRecord("doubtful input", f"{evidence}: {change}")]
        raise ValueError(
            f"The input looks wrong, so nothing was attacked: {evidence}. Pass what it was "
            f"trained with, which is likely to be {change}\nTo audit it as it is, pass {keep}"
        )

    def _best(self, sample: "_Sample") -> Alternative | None:
        if int((~sample.right).sum()) < _LEAST_ERRORS or is_untrained(sample.model.network):
            return None
        measured = [(self.preprocessing, sample.predictions)]
        for steps in self._finalists(sample):
            if (predictions := self._raced(sample, steps)) is not None:
                measured.append((steps, predictions))
        found = (one for pair in measured for one in self._in_each_order(sample, *pair))
        return max(
            (one for one in found if not self._only_adds_contrast(sample, one)),
            key=lambda one: one.right.double().mean() - _COST_OF_A_CHANGE * len(one.changes),
            default=None,
        )

    def _only_adds_contrast(self, sample: "_Sample", better: Alternative) -> bool:
        """Early in training, the biases drown out the image, so more contrast helps.

        Such a model is undecided as it is. With the alternative it stays weak, and is far more or
        less confident than accurate, which it would not be on the input that it was trained with.
        """
        if NORMALISATION not in better.changes:
            return False
        chance = 1 / sample.model.num_classes
        shares = sample.confidence(self.preprocessing), sample.confidence(better.preprocessing)
        before, after, accuracy = (
            (share - chance) / (1 - chance)
            for share in (*shares, float(better.right.double().mean()))
        )
        return before < _UNDECIDED and accuracy < _WEAK and abs(after - accuracy) > _MISCALIBRATED

    def _alternatives(self, sample: "_Sample") -> list[Preprocessing]:
        own, is_colour = self.preprocessing, sample.channels == 3
        found = [replace(own, bgr=not own.bgr)] if is_colour else []
        if not self.normalises_itself:
            usual = [None, _HALVES, IMAGENET if is_colour else _MNIST, sample.statistics()]
            usual += [_CENTRED, _BYTES]
            found += [*self.likely, *(Preprocessing(one, own.bgr) for one in usual)]
            if is_colour:
                found += [Preprocessing(one, not own.bgr) for one in (None, _HALVES, IMAGENET)]
                found += [Preprocessing(_CIFAR10, own.bgr), _CAFFE]
        return [one for one in dict.fromkeys(found) if self._changes(one)]

    def _changes(self, steps: Preprocessing) -> tuple[str, ...]:
        ours, theirs = self.preprocessing.normalize(), steps.normalize()
        is_same = ours.mean.allclose(theirs.mean, atol=1e-3) and ours.std.allclose(theirs.std, 1e-2)
        differs = {NORMALISATION: not is_same, CHANNEL_ORDER: steps.bgr != self.preprocessing.bgr}
        return tuple(name for name in differs if differs[name])

    def _finalists(self, sample: "_Sample") -> list[Preprocessing]:
        """Those that put most of a few errors right. A very wrong input earns more of them."""
        errors = (~sample.right).nonzero().squeeze(1)
        rows = errors[: _SCREENED * (3 if len(errors) > len(sample.right) / 3 else 1)]
        mended = {}
        for steps in self._alternatives(sample):
            predictions = sample.predicted(steps, rows)
            mended[steps] = self._most_right(predictions, sample.labels[rows]) / len(rows)
        ranked = sorted(mended, key=mended.__getitem__, reverse=True)
        return [steps for steps in ranked[:_FINALISTS] if mended[steps] >= _LEAST_MENDED]

    def _raced(self, sample: "_Sample", steps: Preprocessing) -> Tensor | None:
        """Its predictions on the whole sample, unless it falls behind on the way."""
        predictions = sample.labels[:0]
        for rows in torch.arange(len(sample.labels)).split(_ROUND):
            predictions = torch.cat([predictions, sample.predicted(steps, rows)])
            seen = slice(len(predictions))
            right = sample.right[seen]
            lead = self._most_right(predictions, sample.labels[seen]) - int(right.sum())
            if lead < int((~right).sum()) * _LEAST_ERROR_SHARE / 2 - 1:
                return None
        return predictions

    def _most_right(self, predictions: Tensor, labels: Tensor) -> int:
        wanted = [labels, *(order[labels] for order in self.orders)]
        return max(int((predictions == one).sum()) for one in wanted)

    def _in_each_order(
        self, sample: "_Sample", steps: Preprocessing, predictions: Tensor
    ) -> Iterator[Alternative]:
        labels, changes = sample.labels, self._changes(steps)
        for order in (None, *self.orders):
            wanted = labels if order is None else order[labels]
            right = predictions == wanted
            if _kappa(predictions, wanted) >= _LEAST_KAPPA and is_better(right, sample.right):
                reordered = () if order is None else (CLASS_ORDER,)
                yield Alternative(steps, order, changes + reordered, right)
        if len(labels.unique()) > _MOST_FITTED_CLASSES:
            return
        # Any order at all. Each half of the sample is judged by the order that suits the other.
        wanted, odd = labels.clone(), torch.arange(len(labels)) % 2 == 1
        for half in (odd, ~odd):
            wanted[half] = self._fitted_order(sample, predictions, ~half)[labels[half]]
        right = predictions == wanted
        is_sound = _kappa(predictions, wanted) >= _LEAST_KAPPA_WHEN_FITTED
        if is_sound and is_better(right, sample.right) and is_better(right, predictions == labels):
            order = self._fitted_order(sample, predictions, odd | ~odd)
            yield Alternative(steps, order, (*changes, CLASS_ORDER), predictions == order[labels])

    def _fitted_order(self, sample: "_Sample", predictions: Tensor, rows: Tensor) -> Tensor:
        classes = sample.labels.unique()
        outputs = torch.cat([classes, predictions[predictions >= 0]]).unique()
        outputs = outputs if self.may_use_other_outputs else classes
        counts = (sample.labels[rows, None] == classes).double().T
        counts = counts @ (predictions[rows, None] == outputs).double()
        stays = 0.1 * (classes[:, None] == outputs)  # For a class that the sample says nothing of.
        _, chosen = optimize.linear_sum_assignment((counts + stays).numpy(), maximize=True)
        order = torch.arange(sample.model.num_classes)
        order[classes] = outputs[chosen]
        # The labels with no image take the outputs that are left.
        absent = ~torch.isin(torch.arange(len(order)), classes)
        displaced = absent & torch.isin(order, outputs[chosen])
        order[displaced] = classes[~torch.isin(classes, outputs[chosen])]
        return order


def is_better(right: Tensor, than: Tensor) -> bool:
    """Whether one accuracy is higher than another on the same images, beyond doubt and by much."""
    wins, losses = int((right & ~than).sum()), int((than & ~right).sum())
    gain, errors = (wins - losses) / len(right), float((~than).double().mean())
    if gain < max(_LEAST_GAIN, min(_LEAST_ERROR_SHARE * errors, _LARGE_GAIN)):
        return False
    return stats.binom.sf(wins - 1, wins + losses, 0.5) <= _SIGNIFICANCE  # McNemar's exact test.


def text_orders(labels: int) -> list[Tensor]:
    """For folders 0, 1, 2, … 10 that one side sorted as text, and the other as numbers."""
    as_text = torch.tensor(sorted(range(labels), key=str))
    return [as_text, as_text.argsort()] if labels > 10 else []


def _kappa(predictions: Tensor, labels: Tensor) -> float:
    """Cohen's: 0 for a model that ignores the image, and 1 for one that is always right."""
    by_chance = float((predictions[:, None] == labels).double().mean())
    return (float((predictions == labels).double().mean()) - by_chance) / max(1e-9, 1 - by_chance)


class _Sample:
    """Some of the images, in a fixed random order, since files are often sorted by class."""

    def __init__(self, model: ModelUnderAttack, current: Preprocessing) -> None:
        order = torch.randperm(len(model.x), generator=torch.Generator().manual_seed(0))
        self.model, self.rows, self.channels = model, order[:MOST_CHECKED], model.x.shape[1]
        self.labels, self.predictions = model.y[self.rows], model.predictions[self.rows]
        self.right = self.predictions == self.labels
        self.undo = current.normalize().to(model.device).undo

    def statistics(self) -> tuple[Numbers, Numbers]:
        images = self.model.images(self.rows[: 4 * _ROUND])
        std, mean = (part.tolist() for part in torch.std_mean(images, dim=(0, 2, 3)))
        return tuple(np.round(mean, 3).tolist()), tuple(np.round(std, 3).clip(0.001).tolist())

    def predicted(self, steps: Preprocessing, rows: Tensor) -> Tensor:
        """As if the model started with these steps instead. -1 where it cannot take such input."""
        try:
            return self._scores(steps, rows).argmax(dim=1)
        except (ValueError, RuntimeError, AssertionError, IndexError, OverflowError):
            return torch.full_like(rows, -1)

    def confidence(self, steps: Preprocessing) -> float:
        z = self._scores(steps, torch.arange(min(_ROUND, len(self.rows))))
        return float(z.softmax(dim=1).amax(dim=1).mean())

    def _scores(self, steps: Preprocessing, rows: Tensor) -> Tensor:
        images = self.model.images(self.rows[rows])
        return self.model.scores(self.undo(steps.normalize().to(images.device)(images)))
