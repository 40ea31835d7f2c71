"""`gccs train`."""

from pathlib import Path

from gccs_plugin.storage.files import write_atomically

from ..auditing import starts_with
from ..checkpoints import save_trained
from ..defenses import BASELINE
from ..experiment import TrainCommand, check_own_options
from ..preparation import build_trainer, chosen_kernels, configured_rows, with_preset
from ..progress import note
from ..results import digest
from ..training import (
    HISTORY_COLUMNS,
    EpochRecord,
    History,
    collapse,
    history_files,
    history_paths,
    outputs,
)
from ..user_code import source_digest
from ..workers import Workers, joined_workers

_FITTED = 0.8  # A training accuracy.


def run(options: TrainCommand, command_line: str) -> str:
    with chosen_kernels(options.deterministic), joined_workers(options.timeout) as workers:
        return _train(options, workers)


def _train(options: TrainCommand, workers: Workers) -> str:
    options = with_preset(options)
    out, (defense, baseline) = options.out, configured_rows([options.defense, BASELINE], options)
    stages = [baseline, defense] if defense.fine_tuned else [defense]
    check_own_options(options, [options.defense, *(stage.name for stage in stages)])
    if len(options.eps) > 1:
        raise ValueError("Training takes one --eps.")
    if out.is_dir():
        raise ValueError(f"--out must name a file; {out} is a folder.")
    if workers.is_main and not options.overwrite:
        _refuse_to_replace(out)
    trainer = build_trainer(options)
    trainer.replica.workers = workers
    if workers.is_main:
        out.parent.mkdir(parents=True, exist_ok=True)
        note(trainer.describe())

    network = source_digest(trainer.setup.model) if ":" in trainer.setup.model else None
    key = [trainer.data.fingerprint, trainer.setup, network, options.seed]
    snapshots = []
    for stage in stages:
        key.append(stage.identity)  # A fine-tuned model depends on the stage before it too.
        snapshots.append(out.with_name(f".{out.name}.{digest(key)}.resume"))
    model, history = None, list[EpochRecord]()
    with workers.process_group(trainer.device):
        for stage, snapshot in zip(stages, snapshots, strict=True):
            model, outcome = trainer.fit(stage, options.seed, start=model, snapshot=snapshot)
            history += outcome.history
            if workers.is_main and (outcome.diverged or stage is defense):
                for path, content in history_files(out, history).items():
                    write_atomically(path, content)
            if outcome.diverged:
                raise ValueError(
                    f"The loss or a weight of {stage.name} was not finite in epoch "
                    f"{outcome.epoch}, so no model was saved. Lower --learning-rate or the "
                    "setting, or use --precision fp32."
                )
    if not workers.is_main:
        return ""
    assert model is not None
    save_trained(model, out, trainer, defense, options.seed)
    for snapshot in snapshots:
        snapshot.unlink(missing_ok=True)
    test = trainer.data.test
    z = outputs(model, test, options.workers)
    accuracy = ((z.argmax(dim=1) == test.labels) & z.isfinite().all(dim=1)).double().mean()
    lines = [f"Test accuracy {accuracy:.2%}. Wrote {out}"]
    lines.append("Each epoch's loss and accuracy are in {} and {}".format(*history_paths(out)))
    if reason := collapse(z, test.labels, diverged=False):
        lines.append(f"WARNING near chance: {reason}. {_advice(history, options, len(test))}")
    return "\n".join(lines)


def _refuse_to_replace(out: Path) -> None:
    """The history of a run that diverged may go."""
    table, figure = history_paths(out)
    is_ours = starts_with(table, ",".join(HISTORY_COLUMNS))
    for path in (out,) if is_ours else (out, table, figure):
        if path.exists():
            raise ValueError(f"{path} exists. Change --out, or pass --overwrite to replace it.")


def _advice(history: History, options: TrainCommand, test_images: int) -> str:
    if history[-1].accuracy > _FITTED:
        start = "" if options.pretrained else ", or start from a --pretrained timm model"
        return (
            f"It fits its training images but not the {test_images:,} test images. Check that both "
            f"have the same labels. If they do, add images{start}."
        )
    return (
        "It does not fit its training images either. Try a lower --learning-rate or "
        "--weight-decay, more --epochs, or a smaller --eps if it has an adversary."
    )
