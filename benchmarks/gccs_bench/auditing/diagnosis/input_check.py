"""Does the model do better with another resizing, normalisation, or order of channels or classes?

An audit of the wrong input is worth nothing, so this runs before any attack. An alternative wins
if it is `_LEAST_GAIN` more accurate, has a lower loss, and is well above chance.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy import optimize, stats
from torch import Tensor, nn

from gccs_adapters.guard import seeded
from gccs_plugin.preprocessing.normalize import IMAGENET, Numbers
from gccs_plugin.preprocessing.steps import Preprocessing, Resizing
from gccs_plugin.torch_guards.weights import is_untrained

from ...measures import WarningRecord, paired_difference
from ..attacks.model import ModelUnderAttack

SIZE, RESIZING, NORMALISATION = "size", "resizing", "normalisation"
CHANNEL_ORDER, CLASS_ORDER = "channel order", "class order"
EVERYTHING = frozenset({SIZE, RESIZING, NORMALISATION, CHANNEL_ORDER, CLASS_ORDER})

MOST_CHECKED = 500
_LEAST_GAIN = 0.02  # And never a single image.
_NEAR_CHANCE = 0.1  # Of the way from guessing to perfect.
_SIGNIFICANCE = 0.005  # One-sided, and low because there are several alternatives.
_UNDECIDED = 0.2  # Of the way from guessing to certain.

_BATCH = 32
_MOST_FITTED_CLASSES = 1000
_CIFAR10 = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
_MNIST = (0.1307,), (0.3081,)
_HALVES, _CENTRED, _BYTES = ((0.5,), (0.5,)), ((0.5,), (1.0,)), ((0.0,), (1 / 255,))
_CAFFE = Preprocessing((IMAGENET[0][::-1], (1 / 255,) * 3), bgr=True)


@dataclass(frozen=True)
class Alternative:
    """One way to give the model its input, and how it does on each image of the sample."""

    preprocessing: Preprocessing
    scores: Tensor
    wanted: Tensor  # The output that counts as right.
    changes: tuple[str, ...] = ()
    order: Tensor | None = None  # For each label, the output that would stand for it.

    @cached_property
    def right(self) -> Tensor:
        return self.scores.argmax(dim=1) == self.wanted

    @cached_property
    def loss(self) -> float:
        """Cross-entropy at its best temperature, so that mere confidence counts for nothing."""
        z = self.scores.double().log_softmax(dim=1).clamp_min(-1e30)
        z = z / z.amin(dim=1).median().neg()
        sharpened = (factor * z for factor in torch.logspace(-1, 3, 33))
        return min(float(nn.functional.cross_entropy(one, self.wanted)) for one in sharpened)

    @property
    def is_near_chance(self) -> bool:
        """Chance is what these predictions would get on shuffled labels."""
        chance = float((self.scores.argmax(dim=1)[:, None] == self.wanted).double().mean())
        by_luck = stats.binom.isf(_SIGNIFICANCE, len(self.wanted), chance)
        return int(self.right.sum()) <= by_luck + _NEAR_CHANCE * (1 - chance) * len(self.wanted)

    def beats(self, other: "Alternative") -> bool:
        gain = int(self.right.sum() - other.right.sum())
        return gain >= other.least_gain and self.loss < other.loss and not self.is_near_chance

    def only_adds_contrast(self, other: "Alternative") -> bool:
        """Early in training, the biases drown out the image, so any contrast helps.

        Such a model is undecided as it is. With this it stays weak, and is still undecided or far
        from calibrated, which it would not be on the input that it was trained with.
        """
        if NORMALISATION not in self.changes:
            return False
        chance, accuracy = 1 / self.scores.shape[1], float(self.right.double().mean())
        before, after = (float(one.scores.softmax(1).amax(1).mean()) for one in (other, self))
        margin = _UNDECIDED * (1 - chance)
        is_settled = after >= chance + margin and abs(after - accuracy) <= margin
        return before < chance + margin and accuracy < 1 - margin and not is_settled

    def surely_beats(self, other: "Alternative") -> bool:
        gain = paired_difference(self.right, other.right)
        return gain.difference > 0 and gain.p_value / 2 <= _SIGNIFICANCE

    @property
    def least_gain(self) -> float:
        return max(2, _LEAST_GAIN * len(self.wanted))


@dataclass(frozen=True)
class InputCheck:
    """`advice` says how to ask for an alternative, and how to state that all is right as it is."""

    preprocessing: Preprocessing  # What the model under attack starts with.
    advice: Callable[[Alternative], tuple[str, str]]
    stated: frozenset[str] = frozenset()  # What the user has said, which is obeyed.
    recorded: frozenset[str] = frozenset()  # What the model's own files say.
    normalises_itself: bool = False
    likely: Sequence[Preprocessing] = ()  # Besides the usual ones.
    orders: Sequence[Tensor] = ()
    may_use_other_outputs: bool = True  # Whether a label may stand for an output that none does.
    resizings: Sequence[Resizing] = ()
    reread: Callable[[Resizing, Tensor], Tensor] | None = None  # These rows of the model's images.

    def run(self, model: ModelUnderAttack) -> list[WarningRecord]:
        """It raises where the evidence is against something that the user did not state."""
        with seeded(0, model.device):  # A random model's draws stay as they would have been.
            search = _Search(self, model)
            better = search.best()
        if better is search.first or is_untrained(model.network):
            return []
        change, keep = self.advice(better)
        before, after = (one.right.double().mean() for one in (search.first, better))
        evidence = (
            f"on {len(better.wanted)} images, the model has {before:.1%} right as it is "
            f"({self.preprocessing}), but {after:.1%} with another {' and '.join(better.changes)}"
        )
        if self.stated.issuperset(better.changes):
            return [WarningRecord("doubtful input", f"{evidence}: {change}")]
        raise ValueError(
            f"The input looks wrong, so nothing was attacked: {evidence}. Pass what it was "
            f"trained with, which is likely to be {change}\nTo audit it as it is, pass {keep}"
        )


class _Search:
    """It changes the colours or the resizing, and goes on from each alternative that wins."""

    def __init__(self, check: InputCheck, model: ModelUnderAttack) -> None:
        self.check, self.model = check, model
        # A fixed random order, since files are often sorted by class.
        order = torch.randperm(len(model.x), generator=torch.Generator().manual_seed(0))
        self.rows, self.labels = order[:MOST_CHECKED], model.y[order[:MOST_CHECKED]]
        self.undo = check.preprocessing.normalize().to(model.device).undo
        scores = self._scores(check.preprocessing, torch.arange(len(self.rows)))
        self.first = Alternative(check.preprocessing, scores, self.labels)

    def best(self) -> Alternative:
        best = self.first
        while int((~best.right).sum()) >= best.least_gain:
            measured = ((steps, self._unless_behind(steps, best)) for steps in self._steps(best))
            found = [
                one
                for steps, scores in ((best.preprocessing, best.scores), *measured)
                if scores is not None
                for one in self._in_each_order(steps, scores)
                if self._wins(one, best)
            ]
            # Of those that are about as good, the simplest and likeliest is reported.
            unbeaten = (one for one in found if not any(other.beats(one) for other in found))
            winner = min(unbeaten, key=lambda one: len(one.changes), default=None)
            if winner is None or winner.only_adds_contrast(self.first):
                break
            best = winner
        return best

    def _wins(self, one: Alternative, best: Alternative) -> bool:
        """Only a significant gain puts a known fact, or the order of the classes, in doubt."""
        known = {*self.check.stated, *self.check.recorded, CLASS_ORDER} - set(best.changes)
        return one.beats(best) and (known.isdisjoint(one.changes) or one.surely_beats(best))

    def _steps(self, best: Alternative) -> list[Preprocessing]:
        now, is_colour = best.preprocessing, self.model.x.shape[1] == 3
        found = [replace(now, bgr=not now.bgr)] if is_colour else []
        if not self.check.normalises_itself:
            usual = [None, _HALVES, IMAGENET if is_colour else _MNIST, self._statistics]
            usual += [_CENTRED, _BYTES]
            found += [*self.check.likely, *(Preprocessing(one, now.bgr) for one in usual)]
            if is_colour:
                found += [Preprocessing(one, not now.bgr) for one in (None, _HALVES, IMAGENET)]
                found += [Preprocessing(_CIFAR10, now.bgr), _CAFFE]
        colours = [replace(one, resizing=now.resizing) for one in dict.fromkeys(found)]
        resized = [replace(now, resizing=one) for one in self.check.resizings]
        return [one for one in (*colours, *resized) if _changes(now, one)]

    def _unless_behind(self, steps: Preprocessing, best: Alternative) -> Tensor | None:
        """Its scores. The errors come first, so most alternatives are soon out of the running."""
        order, scores = best.right.int().argsort(stable=True), torch.empty_like(best.scores)
        errors = int((~best.right).sum())
        # With so many errors, the classes may be in another order too.
        may_miss = errors - best.least_gain if 2 * errors < len(order) else len(order)
        for rows in order.split(max(_BATCH, self.model.free_batch)):
            try:
                scores[rows] = self._scores(steps, rows)
            except (ValueError, RuntimeError, AssertionError, IndexError, OverflowError):
                return None  # The model cannot take such input.
            may_miss -= int((scores[rows].argmax(dim=1) != best.wanted[rows]).sum())
            if may_miss < 0:
                return None
        return scores

    def _in_each_order(self, steps: Preprocessing, scores: Tensor) -> Iterator[Alternative]:
        labels, changes = self.labels, _changes(self.check.preprocessing, steps)
        yield Alternative(steps, scores, labels, changes)
        changes += (CLASS_ORDER,)
        for order in self.check.orders:
            yield Alternative(steps, scores, order[labels], changes, order)
        if len(labels.unique()) > _MOST_FITTED_CLASSES:
            return
        # Any order at all. Each half of the sample is judged by the order that suits the other.
        predictions = scores.argmax(dim=1)
        wanted, odd = labels.clone(), torch.arange(len(labels)) % 2 == 1
        for half in (odd, ~odd):
            wanted[half] = self._fitted_order(predictions, ~half)[labels[half]]
        order = self._fitted_order(predictions, odd | ~odd)
        if Alternative(steps, scores, wanted).beats(self.first) and (order[labels] != labels).any():
            yield Alternative(steps, scores, order[labels], changes, order)

    def _fitted_order(self, predictions: Tensor, rows: Tensor) -> Tensor:
        classes = self.labels.unique()
        outputs = torch.cat([classes, predictions]).unique()
        outputs = outputs if self.check.may_use_other_outputs else classes
        counts = (self.labels[rows, None] == classes).double().T
        counts = counts @ (predictions[rows, None] == outputs).double()
        stays = 0.1 * (classes[:, None] == outputs)  # For a class that the sample says nothing of.
        _, chosen = optimize.linear_sum_assignment((counts + stays).numpy(), maximize=True)
        order = torch.arange(self.model.num_classes)
        order[classes] = outputs[chosen]
        # The labels with no image take the outputs that are left.
        absent = ~torch.isin(torch.arange(len(order)), classes)
        displaced = absent & torch.isin(order, outputs[chosen])
        order[displaced] = classes[~torch.isin(classes, outputs[chosen])]
        return order

    @cached_property
    def _statistics(self) -> tuple[Numbers, Numbers]:
        images = self.model.images(self.rows[: 4 * _BATCH])
        std, mean = (part.tolist() for part in torch.std_mean(images, dim=(0, 2, 3)))
        return tuple(np.round(mean, 3).tolist()), tuple(np.round(std, 3).clip(0.001).tolist())

    def _scores(self, steps: Preprocessing, rows: Tensor) -> Tensor:
        """As if the model started with these steps instead."""
        model, normalize = self.model, steps.normalize().to(self.model.device)

        def images(rows: Tensor) -> Tensor:
            if steps.resizing == self.check.preprocessing.resizing:
                return model.images(rows)
            assert self.check.reread and steps.resizing
            return self.check.reread(steps.resizing, rows).to(model.device)

        batches = map(images, self.rows[rows].split(model.batch_size))
        if steps != self.check.preprocessing:
            batches = map(self.undo, map(normalize, batches))
        return torch.cat(list(map(model.scores, batches)))


def _changes(old: Preprocessing, new: Preprocessing) -> tuple[str, ...]:
    ours, theirs = old.normalize(), new.normalize()
    is_same = ours.mean.allclose(theirs.mean, atol=1e-3) and ours.std.allclose(theirs.std, 1e-2)
    differs = {NORMALISATION: not is_same, CHANNEL_ORDER: new.bgr != old.bgr}
    if old.resizing and new.resizing:
        differs[SIZE] = old.resizing.size != new.resizing.size
        differs[RESIZING] = old.resizing.description != new.resizing.description
    return tuple(name for name in differs if differs[name])


def text_orders(labels: int) -> list[Tensor]:
    """For folders 0, 1, 2, … 10 that one side sorted as text, and the other as numbers."""
    as_text = torch.tensor(sorted(range(labels), key=str))
    return [as_text, as_text.argsort()] if labels > 10 else []
