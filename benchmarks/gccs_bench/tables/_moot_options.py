"""Refusing the options that would have no effect on a table."""

from collections.abc import Sequence

from gccs_adapters.attacks import Attack

from ..defenses import Defense
from ..experiment import Experiment, TuningPlan, flag_name


def refuse_moot_options(
    experiment: Experiment, rows: Sequence[Defense], attacks: Sequence[Attack]
) -> None:
    """A flag may switch off a part of a config file's experiment, as for a quick trial run."""
    given, overriding = experiment.model_fields_set, experiment.overriding

    def refuse(option: str, switch: str, reason: str) -> None:
        if option in given and (option in overriding or switch not in overriding):
            raise ValueError(f"--{flag_name(option)} would have no effect, since {reason}.")

    if experiment.tuning == "never":
        for option in sorted(TuningPlan.model_fields.keys() - {"tuning"}):
            refuse(option, "tuning", "--tuning is never")
    if not experiment.curve_images:
        refuse("curve_eps", "curve_images", "--curve-images is 0")
    if not any("pixel_budget" in attack.flags for attack in attacks):
        refuse("pixel_budget", "attacks", "--attacks has no jsma")
    for row in rows:
        if row.grid:
            _check_grid(row, experiment)


def _check_grid(row: Defense, experiment: Experiment) -> None:
    moot = f"The grid of {row.name} would have no effect, since"
    if row.open_setting is None:
        raise ValueError(f"{moot} the row has no setting left to tune.")
    if experiment.overriding & {"tuning", "tune"}:
        return
    if experiment.tuning == "never":
        raise ValueError(f"{moot} --tuning is never.")
    is_eps = "eps" in experiment.tune and row.open_eps and not row.at_eps(1).open_setting
    if "setting" not in experiment.tune and not is_eps:
        raise ValueError(f"{moot} --tune lacks the stage setting.")
