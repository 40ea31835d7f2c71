"""The budgets that a command accepts."""

from collections.abc import Sequence

from gccs_plugin.threat_models.norms import Norm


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
