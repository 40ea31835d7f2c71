"""`gccs train`."""

from ..checkpoints import save_trained
from ..defenses import BASELINE
from ..experiment import TrainCommand, check_own_options
from ..preparation import build_trainer, chosen_kernels, configured_rows
from ..results import digest
from ..training import correct
from ..user_code import source_digest
from ..workers import Workers, joined_workers


def run(options: TrainCommand, command_line: str) -> str:
    with chosen_kernels(options.deterministic), joined_workers(options.timeout) as workers:
        return _train(options, workers)


def _train(options: TrainCommand, workers: Workers) -> str:
    out, (defense, baseline) = options.out, configured_rows([options.defense, BASELINE], options)
    stages = [baseline, defense] if defense.fine_tuned else [defense]
    check_own_options(options, [options.defense, *(stage.name for stage in stages)])
    if len(options.eps) > 1:
        raise ValueError("Training takes one --eps.")
    if out.is_dir():
        raise ValueError(f"--out must name a file; {out} is a folder.")
    if workers.is_main and out.exists() and not options.overwrite:
        raise ValueError(f"{out} exists. Change --out, or pass --overwrite to replace it.")
    trainer = build_trainer(options)
    trainer.replica.workers = workers
    if workers.is_main:
        out.parent.mkdir(parents=True, exist_ok=True)

    network = source_digest(trainer.setup.model) if ":" in trainer.setup.model else None
    key = [trainer.data.fingerprint, trainer.setup, network, options.seed]
    snapshots = []
    for stage in stages:
        key.append(stage.identity)  # A fine-tuned model depends on the stage before it too.
        snapshots.append(out.with_name(f".{out.name}.{digest(key)}.resume"))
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
