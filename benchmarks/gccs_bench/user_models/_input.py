"""The one place that decides how a data set's images and classes reach a user's model."""

import shlex
from collections import Counter
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from gccs_adapters.guard import Guarded, preprocessed, under_attack
from gccs_plugin.preprocessing.normalize import normalises_itself
from gccs_plugin.preprocessing.shapes import fixed_size
from gccs_plugin.preprocessing.steps import Preprocessing, Resizing, Size, numbers_text
from gccs_plugin.torch_guards.modules import first_convolution, placement

from ..auditing import ModelUnderAttack, input_check
from ..auditing.diagnosing.input_check import Alternative, InputCheck
from ..data import Split
from ..training import outputs
from ..warning import WarningRecord
from ._classes import ClassMapping
from ._open import UserModel
from ._options import ModelOptions

COMPARED = 200  # Images, to choose between two readings.
_MOST_NAMED = 100


@dataclass(frozen=True)
class GivenImages:
    """What is known of the images before any is resized."""

    shape: tuple[int, int, int]  # The commonest.
    sizes: Counter[Size]
    on_disk: bool


@dataclass(frozen=True)
class ModelInput:
    opened: UserModel
    options: ModelOptions
    images: GivenImages

    def channel_counts(self) -> list[int]:
        """Those to try, likeliest first."""
        opened, natural = self.opened, self.images.shape[0]
        likely, stem = natural, first_convolution(opened.network)
        if opened.origin and opened.origin.shape:
            likely = opened.origin.shape[0]
        elif stem and (opened.built_as or opened.own):  # A factory may adapt itself.
            likely = stem.in_channels
        # torchvision's loader makes every file RGB, and Grayscale() makes any file grey.
        counts = [1, 3] if self.images.on_disk or natural == 1 else [natural]
        return sorted(counts, key=lambda channels: (channels != likely, channels != natural))

    def resizing(self, asked: Size | None) -> Resizing | None:
        """The model's own, if it is called for."""
        own = self.opened.own.resizing if self.opened.own else None
        if own is None or not self._follows_own or asked not in (None, own.size):
            return None
        # Images that already have the size were made for it, unless they are files for a pipeline.
        is_ready = set(self.images.sizes) == {own.size}
        if is_ready and not (self.opened.is_published and self.images.on_disk):
            return None
        return own

    def preprocessing(self) -> Preprocessing:
        """A flag beats the file, which beats the network's usual steps."""
        opened, options, steps = self.opened, self.options, Preprocessing()
        if opened.stored is not None:
            steps = opened.stored
        elif opened.own is not None and self._follows_own:
            steps = opened.own
        if options.statistics is not None:
            steps = replace(steps, statistics=options.statistics, source="as given")
        if options.channel_order is not None:
            steps = replace(steps, bgr=options.channel_order == "bgr")
        return replace(steps, resizing=None)

    def model(self, steps: Preprocessing) -> nn.Module:
        """For images in [0, 1]."""
        return preprocessed(self.opened.network, steps)

    def count_outputs(self, model: nn.Module, images: Tensor) -> int:
        """It also shows that the model runs on such images."""
        try:
            with torch.no_grad():
                return Guarded(model)(images.to(placement(model)[0])).shape[1]
        except (RuntimeError, AssertionError, TypeError) as error:
            cause = " ".join(str(error).split())[:300]
            raise ValueError(
                f"{self.opened.name} fails on images of shape {tuple(images.shape[1:])}: {cause}"
            ) from error

    def settle_transform_input(self, model: nn.Module, images: Split) -> list[str]:
        """torchvision sets it with its published weights, and no state dict records it."""
        network, sample = self.opened.network, images.sample(COMPARED)
        if self.opened.built_as is None or not getattr(network, "transform_input", False):
            return []
        when_on = right_on(model, sample)
        network.transform_input = False  # type: ignore[assignment]
        if not self.opened.is_published and right_on(model, sample).sum() > when_on.sum() + 1:
            return ["transform_input is off, since the model is more accurate without it."]
        network.transform_input = True  # type: ignore[assignment]
        return ["transform_input is on, as with torchvision's published weights."]

    def notes(self, steps: Preprocessing) -> list[str]:
        if steps.statistics is not None:
            return [f"Normalisation, {steps.source}: {steps}."]
        order = ", in BGR order" * steps.bgr
        if self.opened.origin or self._normalises_itself:
            return [f"Normalisation: inside the model{order}."]
        return [f"Normalisation: none, so the model gets [0, 1]{order}. See --mean and --std."]

    def check(self, steps: Preprocessing, mapping: ClassMapping) -> InputCheck:
        options, own = self.options, self.opened.own
        values = {
            input_check.NORMALISATION: options.statistics,
            input_check.CHANNEL_ORDER: options.channel_order,
            input_check.CLASS_ORDER: options.classes,
        }
        return InputCheck(
            steps,
            lambda better: _flags_for(better, steps, mapping),
            frozenset(name for name, value in values.items() if value is not None),
            self._normalises_itself,
            likely=[own] if own else [],
            orders=mapping.other_orders(),
            may_use_other_outputs=not mapping.is_by_name,
        )

    def checked(
        self, check: InputCheck, model: nn.Module, images: Split, batch_size: int
    ) -> list[WarningRecord]:
        """Run a check by itself, ahead of any audit."""
        x, y = images.sample(input_check.MOST_CHECKED).tensors()
        try:
            with under_attack(model, seed=0) as guarded:
                return check.run(ModelUnderAttack(guarded, x, y, batch_size))
        except ValueError as error:
            raise ValueError(f"{self.opened.name}: {error}") from error

    @property
    def _normalises_itself(self) -> bool:
        own = self.opened.own
        return normalises_itself(self.opened.network) or bool(
            own and own.source == "inside the model"
        )

    @property
    def _follows_own(self) -> bool:
        """Small images of one size are a data set that the user's weights took as it is."""
        own, images = self.opened.own, self.images
        if own is None or own.resizing is None or self.opened.is_published:
            return own is not None and self.opened.is_published
        small = len(images.sizes) == 1 and min(images.shape[1:]) < min(own.resizing.size)
        fixed_elsewhere = fixed_size(self.opened.network) not in (None, images.shape[1:])
        return images.on_disk and (not small or fixed_elsewhere)


def right_on(model: nn.Module, images: Split) -> Tensor:
    return outputs(Guarded(model), images).argmax(dim=1) == images.labels


def _flags_for(better: Alternative, now: Preprocessing, mapping: ClassMapping) -> tuple[str, str]:
    change, keep = [], []
    if input_check.NORMALISATION in better.changes:
        change.append(_statistics_flags(better.preprocessing))
        keep.append(_statistics_flags(now))
    if input_check.CHANNEL_ORDER in better.changes:
        change.append(f"--channel-order {'rgb' if now.bgr else 'bgr'}")
        keep.append(f"--channel-order {'bgr' if now.bgr else 'rgb'}")
    if better.order is not None:
        change.append(_classes_flag(mapping.reordered(better.order)))
        keep.append(_classes_flag(mapping))
    return " ".join(change), " ".join(keep)


def _statistics_flags(steps: Preprocessing) -> str:
    return "--mean {} --std {}".format(*map(numbers_text, steps.statistics or ((0,), (1,))))


def _classes_flag(mapping: ClassMapping) -> str:
    names = dict(zip(mapping.indices, mapping.classes, strict=True))
    if mapping.outputs > _MOST_NAMED or any("," in name for name in mapping.classes):
        return f"--classes FILE, with a line for each output ({mapping.pairs()})"
    listed = (names.get(output, f"unused-{output}") for output in range(mapping.outputs))
    return f"--classes {shlex.quote(','.join(listed))}"
