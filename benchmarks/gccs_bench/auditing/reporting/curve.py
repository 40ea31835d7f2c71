"""The curve of accuracy against the budget, as text and as a picture."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from gccs_plugin.threat_models.norms import Norm

from ...measures import LEVELS, eps_text
from ...rendering import encoded, styled

_MOST_STEPS, _COVERED, _BAR_WIDTH = 12, 0.95, 50
_MOST_LEVELS = 24  # Small budgets in L∞ are quoted in levels of a byte.
_MOST_TICKS = 6  # More would collide on a phone.


@dataclass(frozen=True)
class Axis:
    """Holds round budgets from zero, and writes a budget in the same unit as them."""

    symbol: str
    in_levels: bool
    budgets: list[float]

    @classmethod
    def covering(cls, distances: np.ndarray, norm: Norm) -> "Axis":
        """Return an axis up to a budget at which nearly every image is misclassified."""
        found = distances[np.isfinite(distances) & (distances > 0)]
        end = float(np.quantile(found, _COVERED)) if len(found) else 1.0
        return cls.up_to(end, norm, _MOST_STEPS, in_levels=_is_in_levels(end, norm))

    @classmethod
    def up_to(cls, end: float, norm: Norm, most_steps: int, *, in_levels: bool) -> "Axis":
        scale = LEVELS if in_levels else 1
        least = max(end * scale / most_steps, 1 if norm.is_whole else 0)
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * digit for digit in (1, 2, 5, 10) if power * digit >= least) / scale
        steps = math.ceil(round(end / step, 6))
        return cls(norm.symbol, in_levels, [index * step for index in range(steps + 1)])

    def text(self, eps: float) -> str:
        return f"{eps * LEVELS:.3g}/{LEVELS}" if self.in_levels and eps else f"{eps:.4g}"


def _is_in_levels(eps: float, norm: Norm) -> bool:
    return norm.has_usual_eps and eps * LEVELS <= _MOST_LEVELS


def curve_text(
    axis: Axis, robust_at: Callable[[float], float], measure: str
) -> Iterator[tuple[str, str]]:
    """Yield the two columns of a header, and then of a bar for each budget until none is left."""
    yield axis.symbol, measure
    for eps in axis.budgets:
        accuracy = robust_at(eps)
        yield axis.text(eps), f"{accuracy:>6.1%}  {'█' * round(_BAR_WIDTH * accuracy)}".rstrip()
        if not accuracy:
            return


def curve_png(
    norm: Norm, measure: str, audited: Mapping[float, float], distances: np.ndarray | None
) -> bytes:
    """Draw a point for each `audited` budget, and the whole curve if there are distances."""
    from matplotlib.figure import Figure

    end = max(audited)
    in_levels = any("/" in eps_text(eps) for eps in audited)
    if distances is not None:
        covering = Axis.covering(distances, norm)
        end, in_levels = max(end, covering.budgets[-1]), covering.in_levels
    axis = Axis.up_to(end, norm, _MOST_TICKS, in_levels=in_levels)
    end = axis.budgets[-1]
    with styled():
        figure = Figure(figsize=(4.6, 2.7), layout="constrained")
        panel = figure.add_subplot(xlabel=f"Size of the perturbation, in {axis.symbol}")
        if distances is not None:
            ordered = np.sort(distances)
            budgets = np.unique([0, *ordered[ordered < end], end])
            left = 1 - np.searchsorted(ordered, budgets, side="right") / len(ordered)
            panel.step(budgets, 100 * left, where="post", color="C0", clip_on=False)
        shares = [100 * share for share in audited.values()]
        line = ":" if distances is None else ""  # Nothing is known between the points.
        panel.plot(list(audited), shares, f"o{line}", color="C0", clip_on=False)
        panel.set(xlim=(0, end), ylim=(0, 100), ylabel=f"{measure}, %")
        panel.set_xticks(axis.budgets, list(map(axis.text, axis.budgets)))
        panel.grid(alpha=0.25)
    return encoded(figure, "png", dpi=220)
