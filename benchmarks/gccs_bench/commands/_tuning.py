"""The flags that say how a table tunes its rows."""

import argparse

from gccs_plugin.arguments.checks import check_choice

from ..results import TuningPlan
from ..table import DEFAULT_STAGES, STAGES
from ..training import VALIDATION_SHARE
from ._numbers import count, names, number, numbers, whole

_MOST_REPEATS = round(1 / VALIDATION_SHARE)


def add_tuning_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("tuning").add_argument
    add(
        "--tuning",
        choices=("stored", "always", "never"),
        default="stored",
        help="stored (default) tunes unless the picks ship with the package; never takes defaults",
    )
    add(
        "--tune",
        type=names,
        help=f"the stages, in order, of {','.join(STAGES)} (default: {','.join(DEFAULT_STAGES)})",
    )
    add("--tune-only", action="store_true", help="print the picks, and leave the test images alone")
    add("--tune-for-clean", action="store_true", help="pick by clean accuracy, and attack no trial")
    usual = ",".join(map(str, TuningPlan.decay_factors))
    add(
        "--decay-factors",
        type=numbers,
        default=TuningPlan.decay_factors,
        help=f"on --weight-decay, which every row tries (default: {usual})",
    )
    add(
        "--trial-length",
        type=number,
        default=TuningPlan.trial_length,
        help="a trial's share of the real run's steps (default: 1); less is quicker and rougher",
    )
    add(
        "--trial-repeats",
        type=_repeats,
        default=TuningPlan.repeats,
        help=f"average each trial over up to {_MOST_REPEATS} validation splits and seeds",
    )
    add(
        "--validation-images",
        type=count,
        default=TuningPlan.validation_images,
        help=f"the most that a trial is scored on (default: {TuningPlan.validation_images})",
    )


def _repeats(text: str) -> int:
    return whole(text, 1, _MOST_REPEATS)


def tuning_plan(options: argparse.Namespace) -> TuningPlan:
    if not 0 < options.trial_length <= 1:
        raise ValueError("--trial-length is a share above 0 and at most 1.")
    never = options.tuning == "never"
    if options.tune == [] or (never and options.tune_only):
        raise ValueError("--tune and --tune-only need a stage to run; --tuning never runs none.")
    for stage in options.tune or ():
        check_choice("stage of --tune", stage, STAGES)
    return TuningPlan(
        options.tuning,
        options.validation_images,
        tuple(sorted(options.decay_factors)),
        options.trial_length,
        TuningPlan.stages if never else tuple(options.tune or DEFAULT_STAGES),
        options.trial_repeats,
        options.tune_for_clean and not never,
    )
