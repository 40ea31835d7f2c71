"""Train one defense and write a checkpoint."""

import argparse
from pathlib import Path

from ..checkpoints import save_trained
from ..defenses import BASELINE
from ..table import digest
from ..training import correct
from ..user_code import source_digest
from ..workers import Workers, joined_workers
from ._numbers import seed
from ._options import add_data_options, add_training_options, build_trainer, configured_rows


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--defense", default="gccs", help="such as gccs (default), gccs-robust or trades=6"
    )
    parser.add_argument("--seed", type=seed, default=0)
    parser.add_argument("--out", type=Path, required=True, help="the checkpoint file")
    parser.add_argument("--overwrite", action="store_true", help="replace --out if it exists")
    add_data_options(parser)
    add_training_options(parser)


def run(options: argparse.Namespace) -> str:
    with joined_workers(options.timeout) as workers:
        return _train(options, workers)


def _train(options: argparse.Namespace, workers: Workers) -> str:
    out, (defense, baseline) = options.out, configured_rows([options.defense, BASELINE], options)
    options.config.check_tables([options.defense, defense.name, *[BASELINE] * defense.fine_tuned])
    if len(options.eps or []) > 1:
        raise ValueError("Training takes one --eps.")
    if out.is_dir():
        raise ValueError(f"--out must name a file; {out} is a folder.")
    if workers.is_main and out.exists() and not options.overwrite:
        raise ValueError(f"{out} exists. Change --out, or pass --overwrite to replace it.")
    trainer = build_trainer(options)
    trainer.replica.workers = workers
    if workers.is_main:
        out.parent.mkdir(parents=True, exist_ok=True)

    stages = [baseline, defense] if defense.fine_tuned else [defense]
    references = [trainer.setup.model, defense.parts[0].name]
    sources = [source_digest(reference) for reference in references if ":" in reference]
    identity = [trainer.data.fingerprint, repr(trainer.setup), options.seed, sources]
    identity += trainer.setup.beyond_repr()
    identity += [stage.options for stage in stages if stage.options]
    snapshots = [out.with_name(f".{out.name}.{digest([identity, s.name])}.resume") for s in stages]
    model = None
    with workers.process_group(trainer.device):
        for stage, snapshot in zip(stages, snapshots, strict=True):
            model, outcome = trainer.fit(stage, options.seed, start=model, snapshot=snapshot)
            if outcome.diverged:
                raise ValueError(
                    f"The loss or a weight of {stage.name} was not finite in epoch "
                    f"{outcome.epoch}, so nothing was saved. Lower --learning-rate or the setting, "
                    "or use --precision fp32."
                )
    if not workers.is_main:
        return ""
    assert model is not None
    save_trained(model, out, trainer, defense, options.seed)
    for snapshot in snapshots:
        snapshot.unlink(missing_ok=True)
    accuracy = correct(model, trainer.data.test, options.workers).double().mean()
    return f"Test accuracy {accuracy:.2%}. Wrote {out}"
