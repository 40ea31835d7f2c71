"""Refusing the options that would have no effect on a table."""

from collections.abc import Iterator, Sequence

from ..defenses import (
    FINE_TUNED,
    Defense,
    Need,
    built_in_parts,
    needs_of_data,
    needs_of_rows,
    refuse_unmet_needs,
)
from ..experiment import Attacks, Experiment, Settings, Training, TuningPlan, flag_name
from ._plan import TablePlan
from ._records import Results
from .tuning import needs_tuning

# These options of training also concern a model that the table is given.
_OF_EVERY_ROW = {"preset", "model", "eps", "norm"}


def refuse_moot_options(plan: TablePlan, stored: Results) -> None:
    """Refuse an option that affects no row, whether this command's or one that the folder has."""
    experiment, data = plan.experiment, plan.trainer.data
    rows = [*plan.defenses, *_stand_ins(stored)]
    if any(row.fine_tuned for row in plan.defenses):
        rows.append(plan.baseline)
    reads_other_files = bool(experiment.validation_set or experiment.checkpoint)
    needs = [
        *_needs_of_training(plan.settings, rows),
        *needs_of_data(data, reads_other_files=reads_other_files),
        *_needs_of_measuring(plan, rows),
    ]
    refuse_unmet_needs(experiment, needs)
    for row in plan.defenses:
        if row.grid:
            _check_grid(row, experiment)


def flags_without_effect(stored: Results) -> set[str]:
    """Return the flags that no stored row depends on, which a new row may therefore change."""
    needs = _needs_of_training(stored.protocol.settings, _stand_ins(stored))
    return {flag_name(name) for need in needs if not need.is_met for name in need.options}


def _stand_ins(stored: Results) -> list[Defense]:
    """Return the folder's trained rows as far as their names tell, which imports no user's code."""
    names = {*stored.tuning, *stored.pending, *(run.row for run in stored.runs if not run.is_given)}
    return [Defense(tuple(built_in_parts(name)), name.endswith(FINE_TUNED)) for name in names]


def _needs_of_training(settings: Settings, rows: Sequence[Defense]) -> Iterator[Need]:
    tuning = TuningPlan.model_fields.keys() - {"tuning"}
    training = {*Training.model_fields, *tuning, "hold_out", "validation_set"} - _OF_EVERY_ROW
    yield Need({*training, "compile", "cuda_graphs"}, bool(rows), "no defense is trained")
    yield from needs_of_rows(settings, rows)
    is_on, is_tuned = settings.tuning != "never", any(map(needs_tuning, rows))
    yield Need(tuning, is_on, "--tuning is never", ["tuning"])
    yield Need(tuning, is_tuned, "no defense has anything left to tune")
    yield Need(
        ["balanced", "validation_set"],
        (is_on and is_tuned) or settings.best_epoch,
        "neither a hyperparameter nor an epoch is selected",
        ["tuning", "best_epoch", "defenses"],
    )
    yield Need(
        ["decay_factors"],
        bool({"decay", "shared"} & set(settings.tune)),
        "--tune lacks the stages decay and shared",
        ["tune"],
    )


def _needs_of_measuring(plan: TablePlan, rows: Sequence[Defense]) -> Iterator[Need]:
    experiment = plan.experiment
    for name in sorted(Attacks.model_fields.keys() - {"attacks"}):
        is_read = any(name in attack.flags for attack in plan.attacks)
        yield Need([name], is_read, "no attack in --attacks takes it", ["attacks", "norm"])
    has_jsma = any(attack.has_own_budget for attack in plan.attacks)
    yield Need(["jsma_images"], has_jsma, "--attacks has no jsma", ["attacks"])
    yield Need(["curve_eps"], experiment.curve_images > 0, "--curve-images is 0", ["curve_images"])
    yield Need(
        ["seeds"],
        bool(rows) or len(experiment.seeds) == 1,
        "a --checkpoint is attacked at one seed",
    )
    yield Need(
        ["model"],
        bool(plan.given) or any(row.network.model is None for row in rows),
        "every defense has a model of its own",
    )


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
