"""The budgets that a command accepts, and how they read."""

import math
from collections.abc import Sequence

from gccs_plugin.threat_models.norms import NORMS, Norm

LEVELS = 255  # Small budgets are quoted in the levels of a byte.


def eps_text(eps: float) -> str:
    """Write a budget as a person would have typed it: 0.2, 2/255 or 0.5/255."""
    if _is_short(eps * LEVELS) and not _is_short(eps):
        return f"{eps * LEVELS:g}/{LEVELS}"
    return f"{eps:g}"


def budget_text(norm: str, eps: float) -> str:
    """Write a budget with its norm, such as "L∞ 2/255"."""
    return f"{NORMS[norm].symbol} {eps_text(eps)}"


def _is_short(number: float) -> bool:
    # A budget may have been through a float32 tensor.
    return math.isclose(number, float(f"{number:.4g}"), rel_tol=1e-7)


def check_budgets(given: Sequence[float] | None, norm: Norm, flag: str = "--eps") -> None:
    if given is None and not norm.has_usual_eps:
        raise ValueError(f"--norm {norm.name} needs --eps, such as {norm.example_eps:g}.")
    for eps in given or []:
        if eps >= norm.largest_eps:
            raise ValueError(
                f"{flag} {eps:g} covers the whole [0, 1] range of a pixel. "
                f"Did you mean {eps:g}/255?"
            )
        norm.checked(eps)
