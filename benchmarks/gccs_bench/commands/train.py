"""The command `gccs train`, which trains one defense and writes its checkpoint."""

from dataclasses import replace

from gccs_adapters.memory import batch_limit

from ..data.feed import correct_outputs, outputs
from ..data.image_record import write_sketches
from ..defenses.defense import BASELINE, Defense
from ..defenses.fingerprints import UserCode
from ..defenses.unused_options import refuse_moot_training
from ..devices import chosen_kernels
from ..options.commands import TrainCommand
from ..options.parsing import check_own_options
from ..rendering.progress import note
from ..storage.output import OutputFolder, output_folder
from ..training.history import (
    EpochRecord,
    History,
    collapse,
    history_files,
    history_names,
    is_history,
)
from ..training.trainer import build_trainer, configured_defenses
from ..workers import Workers, training_workers

_FITTED = 0.8  # Above this training accuracy, a model counts as fitting its training images.


def run(options: TrainCommand, command_line: str) -> str:
    """Train one defense, write its checkpoint and history, and return the summary to print."""
    options = options.with_preset()
    defense, baseline = configured_defenses([options.defense, BASELINE], options)
    stages = [baseline, defense.started_from(baseline)] if defense.fine_tuned else [defense]
    for stage in stages:
        stage.refuse_options(("grid", "title"), "gccs train")
    check_own_options(options, [options.defense, *(stage.name for stage in stages)])
    if len(options.eps) > 1:
        raise ValueError("Training takes one --eps.")
    if options.out.is_dir():
        raise ValueError(f"--out must name a file; {options.out} is a folder.")
    with (
        chosen_kernels(repeat_exactly=options.deterministic),
        batch_limit(options.batch_limit),
        training_workers(options.timeout, options.device) as workers,
        output_folder(
            options.out,
            "training",
            overwrite=options.overwrite,
            workers=workers,
            is_one_file=True,
            command=options,
        ) as output,
    ):
        return _train(options, stages, output, workers)


def _train(
    options: TrainCommand, stages: list[Defense], output: OutputFolder, workers: Workers
) -> str:
    out = options.out
    if workers.is_main:
        _claimed(output, out.name)
    # A killed run must not resume under code or files that have changed since.
    factories = [options.model] if ":" in options.model else []
    code = UserCode([*factories, *(name for stage in stages for name in stage.user_code)]).digest()
    trainer = build_trainer(options)
    refuse_moot_training(options, trainer.setup, trainer.data, stages)
    trainer.replica.workers = workers
    if workers.is_main:
        note(trainer.describe())

    stages = [trainer.with_start_weights(stage) for stage in stages]
    model, history = None, list[EpochRecord]()
    work = output.work.under(trainer.identity, options.seed, code)
    with workers.process_group(trainer.device):
        for stage in stages:
            work = work.under(stage.identity)  # A fine-tuned model depends on the stage before too.
            model, outcome = trainer.fit(stage, options.seed, start=model, work=work)
            history += outcome.history
            if outcome.diverged:
                if workers.is_main:
                    output.work.clear()  # Going on from it would only diverge again.
                    if not (output.path / out.name).exists():
                        _claimed(output, out.name).replace(history_files(out.name, history))
                        output.unfinished.unlink(missing_ok=True)  # It delivered no model.
                raise ValueError(
                    f"The loss or a weight of {stage.name} was not finite in epoch "
                    f"{outcome.epoch}, so no model was saved. Lower --learning-rate or the "
                    "defense's own setting, or use --precision fp32."
                )
    if not workers.is_main:
        return ""
    assert model is not None
    checkpoint = trainer.checkpoint(model, stages[-1], options.seed)
    _claimed(output, out.name).replace({out.name: checkpoint} | history_files(out.name, history))
    write_sketches(out, trainer.data, trainer.data.train)
    test = trainer.data.test
    logits = outputs(model, test, options.workers)
    is_correct = correct_outputs(logits, test.labels)
    lines = [f"Test accuracy {is_correct.double().mean():.2%}. Wrote {out}"]
    lines.append("Each epoch's loss and accuracy are in {} and {}".format(*history_names(str(out))))
    if reason := collapse(logits, test.labels, diverged=False):
        lines.append(f"WARNING near chance: {reason}. {_advice(history, options, len(test))}")
    return "\n".join(lines)


def _claimed(output: OutputFolder, model: str) -> OutputFolder:
    """Return the folder, ready to write, or refuse if a model or a user's file is in the way.

    A training history without its model may be replaced.
    """
    table, figure = history_names(model)
    for name in [model] if is_history(output.path / table) else [model, table, figure]:
        output.refuse_existing(name)
    return replace(output, overwrite=True)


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
