"""Check whether another resizing, normalisation, channel order or class order suits a model better.

An audit of the wrong input is worth nothing, so this runs before any attack. An alternative wins
if it is more accurate by `_LEAST_GAIN`, has a lower loss, and is well above chance.
"""

import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

import numpy as np
import scipy
import torch
from torch import Tensor, nn

from gccs_adapters.guard import SelectedOutputs, abstains, normalises_itself, preprocessed, seeded
from gccs_plugin._support.checks import check_choice
from gccs_plugin._support.networks import is_untrained
from gccs_plugin._support.preprocessing import (
    IMAGENET,
    Numbers,
    Preprocessing,
    Resizing,
    Statistics,
    numbers_text,
)

from ..measures import WarningRecord, paired_difference
from ..rendering.progress import track
from .attacks.model import ModelUnderAttack

SIZE, RESIZING, NORMALISATION = "size", "resizing", "normalisation"
CHANNEL_ORDER, CLASS_ORDER = "channel order", "class order"
EVERYTHING = frozenset({SIZE, RESIZING, NORMALISATION, CHANNEL_ORDER, CLASS_ORDER})

MOST_CHECKED = 500  # More images would show a smaller gain, but each alternative would cost more.
_LEAST_GAIN = 0.02  # A smaller gain in accuracy, or a gain of one image, is taken for noise.
_NEAR_CHANCE = 0.1  # The lowest tenth of the range from chance to 100% counts as guessing.
_SIGNIFICANCE = 0.005  # This one-sided level is low because there are several alternatives.

_BATCH = 32  # An alternative can be abandoned after each batch of this many images.
_CIFAR10 = (0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2616)
_MNIST = (0.1307,), (0.3081,)
_HALVES, _CENTRED, _BYTES = ((0.5,), (0.5,)), ((0.5,), (1.0,)), ((0.0,), (1 / 255,))
_CAFFE = Preprocessing((IMAGENET[0][::-1], (1 / 255,) * 3), bgr=True)


@dataclass(frozen=True)
class Alternative:
    """Holds one way to give the model its input, and the outputs that result."""

    preprocessing: Preprocessing
    scores: Tensor
    wanted: Tensor  # This is the output that counts as correct for each image.
    changes: tuple[str, ...] = ()
    order: Tensor | None = None  # It gives each label's output, if the class order changes.

    @cached_property
    def correct(self) -> Tensor:
        return self.scores.argmax(dim=1) == self.wanted

    @cached_property
    def loss(self) -> float:
        """Return the cross-entropy at its best temperature, so that confidence does not count."""
        z = self.scores.double().log_softmax(dim=1).clamp_min(-1e30)
        z = z / z.amin(dim=1).median().neg()
        sharpened = (factor * z for factor in torch.logspace(-1, 3, 33))
        return min(float(nn.functional.cross_entropy(logits, self.wanted)) for logits in sharpened)

    @property
    def is_near_chance(self) -> bool:
        """Return whether these predictions do hardly better than they would on shuffled labels."""
        chance = float((self.scores.argmax(dim=1)[:, None] == self.wanted).double().mean())
        by_luck = scipy.stats.binom.isf(_SIGNIFICANCE, len(self.wanted), chance)
        return int(self.correct.sum()) <= by_luck + _NEAR_CHANCE * (1 - chance) * len(self.wanted)

    def beats(self, other: "Alternative") -> bool:
        """Return whether this input is more accurate, has a lower loss and is above chance."""
        gain = int(self.correct.sum() - other.correct.sum())
        return gain >= other.least_gain and self.loss < other.loss and not self.is_near_chance

    def surely_beats(self, other: "Alternative") -> bool:
        """Return whether this input is significantly more accurate, in a paired test."""
        gain = paired_difference(self.correct, other.correct)
        return gain.difference > 0 and gain.p_value / 2 <= _SIGNIFICANCE

    @property
    def least_gain(self) -> float:
        return max(2, _LEAST_GAIN * len(self.wanted))


@dataclass(frozen=True)
class InputCheck:
    """Describes a model's present input, and the alternatives to try.

    Attributes:
        preprocessing: The steps with which the model under attack starts.
        advice: Returns the options that state the named properties of an input.
        stated: The properties that the user has stated. They are obeyed, with at most a warning.
        recorded: The properties that the model's files give. Only a significant gain questions one.
        normalises_itself: Whether the model holds a normalisation layer, so that no other is tried.
        likely: Colour steps to try besides the usual ones.
        orders: Class orders to try besides the one that fits best.
        may_use_other_outputs: Whether a label may move to an output that no label has now.
        resizings: The other resizings to try.
        reread: Returns some rows of the model's images under one of those resizings.
    """

    preprocessing: Preprocessing
    advice: Callable[[Alternative, Collection[str]], str]
    stated: frozenset[str] = frozenset()
    recorded: frozenset[str] = frozenset()
    normalises_itself: bool = False
    likely: Sequence[Preprocessing] = ()
    orders: Sequence[Tensor] = ()
    may_use_other_outputs: bool = True
    resizings: Sequence[Resizing] = ()
    reread: Callable[[Resizing, Tensor], Tensor] | None = None

    def run(self, model: ModelUnderAttack) -> list[WarningRecord]:
        """Raise if the evidence is against an unstated property, and warn for a stated one."""
        if is_untrained(model.network):
            return []
        stated = self.stated
        if any(getattr(part, "normalization_is_stated", False) for part in model.network.modules()):
            stated |= {NORMALISATION}
        with seeded(0, model.device):  # A random model's draws stay as they would have been.
            search = _Search(replace(self, stated=stated), model)
            better = obedient = search.best()
            # Only an alternative that obeys the user in everything may stop the audit.
            if stated.issuperset(better.changes):
                obedient = search.first
            elif not stated.isdisjoint(better.changes):
                obedient = search.best(fixed=stated)
        if obedient is not search.first:
            change = self.advice(obedient, obedient.changes)
            keep = self.advice(search.first, obedient.changes)
            raise ValueError(
                f"The input looks wrong, so nothing was attacked: {search.evidence(obedient)} Pass "
                f"what it was trained with, which is likely to be {change}\nTo audit it as it is, "
                f"pass {keep}"
            )
        if better is search.first:
            return []
        detail = (
            f"{search.evidence(better)} The stated input was audited. Change it only if the model "
            f"was trained with {self.advice(better, better.changes)}"
        )
        return [WarningRecord("doubtful input", detail)]


class _Search:
    """Searches greedily for a better input, changing the colours or the resizing at each step."""

    def __init__(self, check: InputCheck, model: ModelUnderAttack) -> None:
        self.check, self.model = check, model
        # A fixed random order, since files are often sorted by class.
        order = torch.randperm(len(model.x), generator=torch.Generator().manual_seed(0))
        self.rows, self.labels = order[:MOST_CHECKED], model.y[order[:MOST_CHECKED]]
        scores = self._scores(check.preprocessing, torch.arange(len(self.rows)))
        is_answered = scores.argmax(dim=1) != model.num_classes - 1
        if abstains(model.network) and is_answered.float().mean() > 0.5:
            # More contrast makes any model surer, so fewer abstentions prove nothing.
            self.rows, self.labels = self.rows[is_answered], self.labels[is_answered]
            scores = scores[is_answered]
        self.first = Alternative(check.preprocessing, scores, self.labels)

    def best(self, fixed: frozenset[str] = frozenset()) -> Alternative:
        """Return the best input that leaves the `fixed` properties as they are."""
        best = self.first
        while int((~best.correct).sum()) >= best.least_gain:
            candidates = track(self._neighbours(best, fixed), "Checking the model's input")
            measured = ((steps, self._unless_behind(steps, best)) for steps in candidates)
            found = [
                candidate
                for steps, scores in ((best.preprocessing, best.scores), *measured)
                if scores is not None
                for candidate in self._in_each_order(steps, scores)
                if fixed.isdisjoint(candidate.changes) and self._wins(candidate, best)
            ]
            # Of those that are about as good, the simplest and likeliest is reported.
            unbeaten = (
                candidate
                for candidate in found
                if not any(other.beats(candidate) for other in found)
            )
            winner = min(unbeaten, key=lambda candidate: len(candidate.changes), default=None)
            if winner is None:
                break
            best = winner
        return best

    def evidence(self, better: Alternative) -> str:
        before, after = (candidate.correct.double().mean() for candidate in (self.first, better))
        text = (
            f"on {len(self.rows)} images, the model's accuracy is {before:.1%} as it is "
            f"({self.check.preprocessing}), but {after:.1%} with another "
            f"{' and '.join(better.changes)}."
        )
        if NORMALISATION in better.changes:
            text += (
                " (An adversarially trained or undertrained model can also gain from more contrast "
                "than it ever saw.)"
            )
        return text

    def _wins(self, candidate: Alternative, best: Alternative) -> bool:
        """Require a significant gain before a known property, or the class order, is changed."""
        known = {*self.check.stated, *self.check.recorded, CLASS_ORDER} - set(best.changes)
        return candidate.beats(best) and (
            known.isdisjoint(candidate.changes) or candidate.surely_beats(best)
        )

    def _neighbours(self, best: Alternative, fixed: frozenset[str]) -> list[Preprocessing]:
        """Return the inputs that differ from `best` in their colours or in their resizing."""
        now, is_colour = best.preprocessing, self.model.x.shape[1] == 3
        found = [replace(now, bgr=not now.bgr)] if is_colour else []
        if not self.check.normalises_itself:
            usual = [None, _HALVES, IMAGENET if is_colour else _MNIST, self._statistics]
            usual += [_CENTRED, _BYTES]
            found += [*self.check.likely, *(Preprocessing(pair, now.bgr) for pair in usual)]
            if is_colour:
                found += [Preprocessing(pair, not now.bgr) for pair in (None, _HALVES, IMAGENET)]
                found += [Preprocessing(_CIFAR10, now.bgr), _CAFFE]
        colours = [replace(steps, resizing=now.resizing) for steps in dict.fromkeys(found)]
        resized = [replace(now, resizing=resizing) for resizing in self.check.resizings]
        changes = ((steps, _changes(now, steps)) for steps in (*colours, *resized))
        return [steps for steps, changed in changes if changed and fixed.isdisjoint(changed)]

    def _unless_behind(self, steps: Preprocessing, best: Alternative) -> Tensor | None:
        """Return the outputs under `steps`, or None as soon as they can no longer beat `best`."""
        scores, errors = torch.empty_like(best.scores), int((~best.correct).sum())
        may_miss = errors - best.least_gain
        # The misclassified images come first, since they decide how much there is to gain. If they
        # are the majority, the class order may be wrong too, and the images stay in random order.
        is_weak = 2 * errors >= len(scores)
        order = torch.arange(len(scores)) if is_weak else best.correct.int().argsort(stable=True)
        for rows in order.split(max(_BATCH, self.model.free_batch)):
            try:
                scores[rows] = self._scores(steps, rows)
            except (ValueError, RuntimeError, AssertionError, IndexError, OverflowError):
                return None  # The model cannot take such input.
            may_miss -= int((scores[rows].argmax(dim=1) != best.wanted[rows]).sum())
            is_behind = self._is_hopeless(scores[: rows[-1] + 1], best) if is_weak else may_miss < 0
            if is_behind:
                return None
        return scores

    def _is_hopeless(self, scores: Tensor, best: Alternative) -> bool:
        """Return whether the first outputs are significantly short of a win, in any class order."""
        predictions, labels = scores.argmax(dim=1), self.labels[: len(scores)]
        orders = [labels, *(order[labels] for order in self.check.orders)]
        orders.append(self._cross_fitted(predictions))
        correct = max(int((predictions == wanted).sum()) for wanted in orders)
        chance = 1 / scores.shape[1]
        needed = max(float(best.correct.double().mean()), chance + _NEAR_CHANCE * (1 - chance))
        return bool(scipy.special.bdtr(correct, len(labels), needed) < _SIGNIFICANCE)

    def _in_each_order(self, steps: Preprocessing, scores: Tensor) -> Iterator[Alternative]:
        labels, changes = self.labels, _changes(self.check.preprocessing, steps)
        yield Alternative(steps, scores, labels, changes)
        changes += (CLASS_ORDER,)
        for order in self.check.orders:
            yield Alternative(steps, scores, order[labels], changes, order)
        predictions = scores.argmax(dim=1)
        if Alternative(steps, scores, self._cross_fitted(predictions)).beats(self.first):
            order = self._fitted_order(predictions, labels)
            if (order[labels] != labels).any():
                yield Alternative(steps, scores, order[labels], changes, order)

    def _cross_fitted(self, predictions: Tensor) -> Tensor:
        """Return each image's output under the class order that fits the other half of them."""
        labels = self.labels[: len(predictions)]
        wanted, odd = labels.clone(), torch.arange(len(labels)) % 2 == 1
        for half in (odd, ~odd):
            wanted[half] = self._fitted_order(predictions[~half], labels[~half])[labels[half]]
        return wanted

    def _fitted_order(self, predictions: Tensor, labels: Tensor) -> Tensor:
        """Return the output for each label under which most of these predictions are correct."""
        classes = self.labels.unique()
        outputs = torch.cat([classes, predictions]).unique()
        outputs = outputs if self.check.may_use_other_outputs else classes
        counts = (labels[:, None] == classes).double().T
        counts = counts @ (predictions[:, None] == outputs).double()
        stays = 0.1 * (classes[:, None] == outputs)  # In a tie, a class keeps its output.
        _, chosen = scipy.optimize.linear_sum_assignment((counts + stays).numpy(), maximize=True)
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
        """Return the outputs that the model would give if it started with these steps."""
        model, now = self.model, self.check.preprocessing

        def images(rows: Tensor) -> Tensor:
            if steps.resizing == now.resizing:
                return model.images(rows)
            assert self.check.reread and steps.resizing
            return self.check.reread(steps.resizing, rows).to(model.device)

        batches = (images(batch) for batch in self.rows[rows].split(model.batch_size))
        if steps != now:
            batches = (_recoloured(batch, now, steps) for batch in batches)
        return torch.cat(list(map(model.scores, batches)))


def _recoloured(images: Tensor, now: Preprocessing, other: Preprocessing) -> Tensor:
    """Return images that give, after the steps `now`, what `images` give after `other`."""
    undo, normalize = now.normalize().undo, other.normalize()
    # Both steps are affine, so a black and a white pixel give their composition.
    pixels = torch.arange(2.0).view(2, 1, 1, 1).expand(2, images.shape[1], 1, 1)
    black, white = undo(normalize(pixels)).to(images.device)
    ordered = images.flip(1) if other.bgr != now.bgr else images
    return torch.addcmul(black, ordered, white - black)


def _changes(old: Preprocessing, new: Preprocessing) -> tuple[str, ...]:
    ours, theirs = old.normalize(), new.normalize()
    is_same = ours.mean.allclose(theirs.mean, atol=1e-3) and ours.std.allclose(theirs.std, 1e-2)
    differs = {NORMALISATION: not is_same, CHANNEL_ORDER: new.bgr != old.bgr}
    if old.resizing and new.resizing:
        differs[SIZE] = old.resizing.size != new.resizing.size
        differs[RESIZING] = old.resizing.description != new.resizing.description
    return tuple(name for name in differs if differs[name])


def _text_orders(labels: int) -> list[Tensor]:
    """Return the orders that arise when the classes 0, 1, … 10 are sorted as text on one side."""
    as_text = torch.tensor(sorted(range(labels), key=str))
    return [as_text, as_text.argsort()] if labels > 10 else []


_MOST_SHOWN = 100  # The advice for `classes=` lists at most this many outputs.


@dataclass
class StatedInput:
    """Holds the arguments of `audit` that describe the input. One that was left out is None."""

    normalize: Statistics | Literal[False] | None
    channel_order: str | None
    classes: Iterable[int] | None
    already_normalized: bool

    def __post_init__(self) -> None:
        if self.channel_order is not None:
            check_choice("channel_order", self.channel_order, ("rgb", "bgr"))
        self.outputs = None if self.classes is None else _outputs(self.classes)
        colours = Preprocessing.given(self.normalize)
        self.preprocessing = replace(colours, bgr=self.channel_order == "bgr")
        if self.already_normalized and colours.statistics is None:
            raise ValueError("already_normalized=True needs normalize=(mean, std), to undo it.")

    def prepared(self, model: nn.Module) -> nn.Module:
        """Return the model with the stated preprocessing and choice of outputs."""
        model = preprocessed(model, self.preprocessing)
        return model if self.outputs is None else SelectedOutputs(model, self.outputs)

    def check(self, model: nn.Module, audited: ModelUnderAttack) -> list[WarningRecord]:
        """Run the check of this input, with advice that names the arguments of `audit`."""
        values = {
            NORMALISATION: self.normalize,
            CHANNEL_ORDER: self.channel_order,
            CLASS_ORDER: self.classes,
        }
        labels, is_inside = int(audited.y.max()) + 1, normalises_itself(model)
        return InputCheck(
            self.preprocessing,
            partial(self._arguments_for, labels, audited.num_classes),
            frozenset(name for name, value in values.items() if value is not None),
            recorded=frozenset({CHANNEL_ORDER} if is_inside else ()),
            normalises_itself=is_inside,
            orders=_text_orders(audited.num_classes),
        ).run(audited)

    def _arguments_for(
        self, labels: int, outputs: int, chosen: Alternative, changes: Collection[str]
    ) -> str:
        """Return the arguments of `audit` that state these properties of the chosen input."""
        steps, arguments, now = chosen.preprocessing, [], self.outputs or range(outputs)
        if NORMALISATION in changes:
            arguments.append(_normalize_argument(steps))
        if CHANNEL_ORDER in changes:
            arguments.append(f"channel_order={'bgr' if steps.bgr else 'rgb'!r}")
        if chosen.order is not None:
            shown = outputs if outputs <= _MOST_SHOWN else min(labels, _MOST_SHOWN)
            listed = ", ".join(str(now[output]) for output in chosen.order[:shown].tolist())
            arguments.append(f"classes=[{listed}{', …' if shown < labels else ''}]")
        elif CLASS_ORDER in changes:
            arguments.append(f"classes={now!r}".replace("range(0, ", "range("))
        return ", ".join(arguments)


def _normalize_argument(steps: Preprocessing) -> str:
    if steps.statistics is None:
        return "normalize=False"
    mean, std = (numbers_text(values, ", ") for values in steps.statistics)
    return f"normalize=([{mean}], [{std}])"


def _outputs(classes: Iterable[int]) -> list[int]:
    try:
        outputs = list(map(operator.index, classes))
    except TypeError:
        outputs = []
    if len(outputs) < 2 or min(outputs) < 0 or len(set(outputs)) < len(outputs):
        raise ValueError(
            "classes must list two or more different outputs of the model, by their indices: one "
            "for each label."
        )
    return outputs
