"""The methods in the search for a robust recipe, with their settings and their cost."""

import json
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from gccs_bench.defenses import Context, Defense, Loss
from gccs_plugin import GCCSLoss
from gccs_plugin.common.ascent import ascend, slope_of
from gccs_plugin.common.defaults import DEFAULT_MEAN
from gccs_plugin.common.margins import margins
from gccs_plugin.common.modules import in_mode
from gccs_plugin.common.norms import Ball, Linf

# In steps of plain training, as measured on the small network.
_ATTACK_STEP = 0.8
_EXTRA = {"trades": 1.0, "recipe": 0.08}
_REGULARISED = 2.5


@dataclass(frozen=True)
class Candidate:
    family: str  # "recipe", "single-step", or the name of a defense in the table.
    # Open to every family.
    rate: float = 4e-3
    decay: float = 0.05
    batch: int = 128
    radius: float = 1.0  # The training budget, over the one that is tested.
    small_head: bool = True
    warm: float = 0.0  # The share of the time that goes to clean images first.
    ramp: float = 0.0  # The share of the steps over which the radius grows from zero.
    average: float = 0.0  # The horizon of a moving average of the weights, as a share of the steps.
    # PGD-AT and TRADES.
    steps: int = 1
    beta: float = 6.0
    # The regularisers.
    penalty: float = 0.0
    # Single-step training and the recipe.
    noise: float = 1.0  # The random start, over the radius.
    # The recipe.
    fit: str = "gccs"  # Or "ce".
    fit_weight: float = 1.0
    wall: float = 4.0
    width: float = 1.0
    softness: float = 0.5
    own_axis: float = 0.0
    project: bool = False  # Take PGD-AT's step, and clip to the radius.
    lenient: float = 1.0  # The share of the step for images that are already misclassified.
    past_wall: float = 0.0  # Stop each image this share of a step beyond its wall.

    @classmethod
    def parse(cls, text: str) -> "Candidate":
        """From a family and its settings, such as `trades beta=3 steps=2`."""
        family, *settings = text.split()
        pairs = (setting.split("=") for setting in settings)
        return cls(family, **{name: json.loads(value) for name, value in pairs})

    @property
    def cost(self) -> float:
        """An estimate for one step of a trial, in steps of plain training."""
        if self.penalty:
            return _REGULARISED
        return 1 + self.steps * _ATTACK_STEP + _EXTRA.get(self.family, 0.0)

    def loss(self, eps: float) -> Loss:
        eps *= self.radius
        if self.family in ("recipe", "single-step") and self.steps != 1:
            raise ValueError(f"A {self.family} trial has one attack step; got steps={self.steps}.")
        if self.family == "recipe":
            return partial(self._recipe, eps=eps)
        if self.family == "single-step":
            return partial(self._single_step, eps=eps)
        setting = self.beta if self.family == "trades" else self.penalty
        name = f"{self.family}={setting}" if setting else self.family
        return Defense.parse(name).loss(Context(eps, attack_steps=self.steps))

    def _single_step(self, model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
        """N-FGSM (de Jorge et al., arXiv 2202.01181): noise, one step, and no projection."""
        anywhere = Ball(x, 1, Linf())
        with in_mode(model, training=False):
            start = self._start(anywhere, eps)
            moved = ascend(anywhere, start, [eps], slope_of(lambda at: cross_entropy(model(at), y)))
        return cross_entropy(model(moved), y)

    def _start(self, ball: Ball, eps: float) -> Tensor:
        return ball.project(ball.centre + ball.norm.noise(ball.centre, self.noise * eps))

    def _recipe(self, model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
        """Every variant that was tried. `robust_loss` is the one that won."""
        z = model(self._towards_the_wall(model, x, y, eps))
        fit = GCCSLoss()(z, y) if self.fit == "gccs" else cross_entropy(z, y)
        crossed = self.width * torch.sigmoid(self._overshoot(z, y) / self.width).mean()
        along = (z.gather(1, y[:, None]) - DEFAULT_MEAN).square().mean() / (2 * DEFAULT_MEAN)
        return self.fit_weight * fit + self.wall * crossed + self.own_axis * along

    def _towards_the_wall(self, model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
        reach, stride = (eps, 1.25 * eps) if self.project else (1, eps)
        overshoot = share = torch.empty(0)

        def score(points: Tensor) -> Tensor:
            nonlocal overshoot, share
            z = model(points)
            overshoot = self._overshoot(z, y)
            share = torch.where(z.argmax(dim=1) == y, 1, self.lenient)
            return overshoot

        def step_size(gradient: Tensor) -> Tensor:
            if not self.past_wall:
                return stride * share[:, None, None, None]
            gain_of_a_step = stride * gradient.abs().sum(dim=(1, 2, 3)) + 1e-9
            needed = self.past_wall - overshoot.detach() / gain_of_a_step
            return stride * needed.clamp(self.lenient, 1)[:, None, None, None]

        ball = Ball(x, reach, Linf())
        with in_mode(model, training=False):
            return ascend(ball, self._start(ball, eps), [step_size], slope_of(score))

    def _overshoot(self, z: Tensor, y: Tensor) -> Tensor:
        return margins(z, y, softness=self.softness)
