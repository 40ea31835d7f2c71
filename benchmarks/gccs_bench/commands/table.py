"""Train GCCS and the baseline defenses, attack them, and print the robustness table."""

import argparse
from pathlib import Path

from gccs_adapters.attacks import TOOLKITS, Threat
from gccs_plugin.arguments.checks import check_choice
from gccs_plugin.threat_models.norms import NORMS

from ..attacks import ATTACKS, DEFAULT_ATTACKS, build_attack
from ..defenses import ALL, BASELINE, PARTS, SLIDES, Defense
from ..report import terminal_table
from ..table import AttackPlan, GivenFile, Table, needs_tuning, run_table
from ..workers import joined_workers
from ._numbers import count, names, number, repeats, seeds, whole
from ._options import (
    add_data_options,
    add_effort_option,
    add_training_options,
    add_user_model_options,
    build_trainer,
    configured_rows,
    user_model_options,
)
from ._tuning import add_tuning_options, tuning_plan

_GROUPS = {"slides": SLIDES, "all": ALL, "none": ()}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("rows").add_argument
    add(
        "--defenses",
        type=names,
        default="slides",
        help="slides (default), all, none, or names such as gccs+jacobian,trades=6 and "
        f"module:function. The parts are {', '.join(PARTS)}",
    )
    add(
        "--checkpoint",
        type=Path,
        action="append",
        default=[],
        help="a checkpoint, or weights for --model, as a row",
    )
    add("--seeds", type=seeds, default="1", help="how many (default: 1), or a list such as 3,4")
    add_tuning_options(parser)
    add_data_options(parser)
    add_training_options(parser)
    add_user_model_options(parser)
    add = parser.add_argument_group("attacks").add_argument
    add(
        "--attacks",
        type=names,
        help=f"of {', '.join(ATTACKS)}; a class such as torchattacks/APGD or art/SquareAttack; or "
        "module:function from (model, x, y, eps) to images (default: those of "
        f"{','.join(DEFAULT_ATTACKS)} that have the norm)",
    )
    add("--toolkit", choices=TOOLKITS, default="art")
    add_effort_option(add)
    add("--steps", type=repeats, default=20, help="of PGD (default: 20)")
    add("--pixel-budget", type=number, help="the share of values for JSMA (default: 0.05)")
    add("--test-images", type=count, help="for clean accuracy (default: all)")
    add("--attack-images", type=count, default=1000, help="default: 1000")
    add("--jsma-images", type=count, default=100, help="default: 100")
    add("--curve-images", type=whole, default=200, help="default: 200; 0 for no curves")
    add = parser.add_argument_group("output").add_argument
    add("--out", type=Path, help="a folder (default: one in runs/, named after the settings)")
    add("--gain-over", metavar="ROW", help="what gains are paired with (default: cross-entropy)")
    add("--overwrite", action="store_true", help="replace the table that is in --out")


def run(options: argparse.Namespace) -> str:
    with joined_workers(options.timeout) as workers:
        table = _table(options)
        folder = run_table(table, options.out, options.command_line, options.overwrite, workers)
    if not workers.is_main:
        return ""
    return f"{terminal_table(folder.read())}\nWrote results.json and the report to {folder.path}"


def _table(options: argparse.Namespace) -> Table:
    config = options.config
    written = [name for text in options.defenses for name in _GROUPS.get(text, (text,))]
    baseline, *rows = configured_rows([BASELINE, *written], options)
    defenses = list({row.name: row for row in rows}.values())
    # What the file's own groups stand for may have options too.
    groups = [row for name, group in _GROUPS.items() if name in config.listed() for row in group]
    named = DEFAULT_ATTACKS if options.attacks is None else options.attacks
    config.check_tables([BASELINE, *written, *(row.name for row in rows), *groups, *named])
    attacks = tuple(
        build_attack(name, config.tables.get(name, {}), vars(options), config.overridden)
        for name in named
    )
    if options.attacks is None:
        attacks = tuple(one for one in attacks if one.norms is None or options.norm in one.norms)
    tuning = tuning_plan(options)
    if not defenses and not options.checkpoint:
        raise ValueError("The table has no rows. Pass --defenses or --checkpoint.")
    if (options.mean or options.classes or options.weights_key) and not options.checkpoint:
        raise ValueError("--mean, --std, --classes and --weights-key describe a --checkpoint.")
    gain_over = Defense.parse(options.gain_over).name if options.gain_over else BASELINE
    if options.gain_over:
        check_choice("row for --gain-over", gain_over, [row.name for row in defenses])
    if options.tune_only and not any(map(needs_tuning, defenses)):
        raise ValueError("--tune-only found no row with anything to tune.")
    trainer = build_trainer(options)
    plan = AttackPlan(
        attacks,
        Threat(NORMS[options.norm](), trainer.setup.eps),
        options.toolkit,
        options.attack_images,
        options.jsma_images,
        options.curve_images,
        options.test_images,
        tuple((options.eps or [])[1:]),
        options.effort,
    )
    given = user_model_options(options, trainer.setup.model)
    checkpoints = [GivenFile(path, given) for path in dict.fromkeys(options.checkpoint)]
    return Table(
        trainer,
        plan,
        defenses,
        baseline,
        checkpoints,
        options.seeds,
        tuning,
        options.preset,
        gain_over,
        options.tune_only,
        stages_given=options.tune is not None,
    )
