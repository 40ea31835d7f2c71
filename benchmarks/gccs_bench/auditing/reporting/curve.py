"""The curve of accuracy against the budget, as text and as a picture."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from gccs_plugin.threat_models.norms import Norm

from ...rendering import STYLE, encoded

_MOST_STEPS, _COVERED, _BAR_WIDTH = 12, 0.95, 50
_LEVELS, _MOST_LEVELS = 255, 24  # Small budgets in L∞ are quoted in levels of a byte.


@dataclass(frozen=True)
class Axis:
    """Round budgets, up to one at which nearly every image has fallen."""

    symbol: str
    in_levels: bool
    budgets: list[float]

    @classmethod
    def covering(cls, distances: Tensor, norm: Norm) -> "Axis":
        found = distances[distances.isfinite() & (distances > 0)].numpy()
        end = float(np.quantile(found, _COVERED)) if len(found) else 1.0
        in_levels = norm.has_usual_eps and end * _LEVELS <= _MOST_LEVELS
        scale = _LEVELS if in_levels else 1
        least = max(end * scale / _MOST_STEPS, norm.is_whole)
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * digit for digit in (1, 2, 5, 10) if power * digit >= least) / scale
        return cls(norm.symbol, in_levels, [at * step for at in range(math.ceil(end / step) + 1)])

    def text(self, eps: float) -> str:
        is_fraction = self.in_levels and 0 < eps < math.inf
        return f"{eps * _LEVELS:.3g}/{_LEVELS}" if is_fraction else f"{eps:.4g}"


def curve_text(axis: Axis, robust_at: Callable[[float], float], measure: str) -> list[str]:
    shares = {axis.text(eps): robust_at(eps) for eps in axis.budgets}
    bars = (
        f"{eps:<12}{share:>6.1%}  {'█' * round(_BAR_WIDTH * share)}".rstrip()
        for eps, share in shares.items()
    )
    return [f"{'eps':<12}{measure}", *bars]


def curve_png(axis: Axis, distances: Tensor, measure: str) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    ordered, end = np.sort(distances.numpy()), axis.budgets[-1]
    budgets = np.unique([0, *ordered[ordered < end], end])
    left = 100 * (1 - np.searchsorted(ordered, budgets, side="right") / len(ordered))
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8, 3.6), layout="constrained")
        panel = figure.add_subplot(xlabel=f"{axis.symbol} eps", ylabel=f"{measure}, %")
        panel.step(budgets, left, where="post")
        panel.set(xlim=(0, end), ylim=(0, 101))
        panel.set_xticks(axis.budgets, list(map(axis.text, axis.budgets)))
        panel.grid(alpha=0.25)
    return encoded(figure, "png")
