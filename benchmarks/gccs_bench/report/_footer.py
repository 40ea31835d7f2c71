"""The notes under a table, which say how its figures were made."""

from ..defenses import Context, built_in_parts
from ..results import CLEAN_TOLERANCE, AttackRecord, Column, Protocol, Results, TuningPlan
from ._summary import Row


def footer(results: Results, rows: list[Row]) -> list[str]:
    protocol = results.protocol
    attacks, norm = protocol.attacks, protocol.threat.norm
    seeds = {", ".join(map(str, row.seeds)) for row in rows}
    seed_text = "; ".join(f"{row.title} {row.seeds}" for row in rows)
    effort = "" if attacks.effort == AttackRecord.effort else f" (effort: {attacks.effort})"
    lines = [
        f"Clean: {attacks.test_images:,} test images. The {norm.symbol} attacks share a sample of "
        f"{attacks.images:,}, at eps {norm.budget_text(attacks.eps)}. An image counts if it is "
        f"right both clean and attacked. Seeds: {seeds.pop() if len(seeds) == 1 else seed_text}.",
        *(_attack_text(column, protocol, rows) for column in results.columns),
        f"Worst case: the images that survive the audit{effort} and every {norm.symbol} attack "
        "here; an upper bound. Gain: its paired difference from cross-entropy's. Balanced: the "
        "mean over classes. Brackets are 95% intervals.",
        _training_text(protocol, rows),
    ]
    if attacks.other_eps:
        lines.append(
            f"Each block attacks the same models. They were trained and tuned for "
            f"{protocol.threat}, and step sizes above are for that budget too."
        )
    if protocol.tuning.mode == "never":
        lines.append("Settings: not tuned.")
    elif not all(row.is_old for row in rows):
        lines.append(_tuning_text(protocol.tuning))
    if protocol.preset:
        lines.append(
            f"Published: the maximum test accuracy in the GCCS authors' slides for "
            f"{protocol.preset}. Ours is not chosen on the test images."
        )
    return lines


def _tuning_text(plan: TuningPlan) -> str:
    factors = ", ".join(f"{factor:g}" for factor in plan.decay_factors)
    length = (
        "as many steps as" if plan.trial_length == 1 else f"{plan.trial_length:.0%} of the steps of"
    )
    return (
        f"Settings: each row tried the weight decay × {factors}, then three more values of its own "
        f"setting, or else of the learning rate. A trial takes {length} the real run. The pick has "
        "the best mean of clean and worst-case accuracy on a validation split, among the trials "
        f"without a warning, if any, and within {100 * CLEAN_TOLERANCE:g} points of the best clean "
        "accuracy of those."
    )


def _attack_text(column: Column, protocol: Protocol, rows: list[Row]) -> str:
    if not column.has_own_budget:
        return f"{column.label}: {column.description}."
    beside = f" Worst case, {column.norm}: those that survive both it and the audit at that budget."
    return (
        f"{column.label}: the sample's first {protocol.attacks.jsma_images:,} images, "
        f"{column.description}. Not part of the worst case."
        + beside
        * any(column.worst_case in run.outcomes for row in rows for run in row.runs)
    )


def _training_text(protocol: Protocol, rows: list[Row]) -> str:
    training, schedule = protocol.training, protocol.training.schedule
    epoch = "the epoch that was best on validation" if training.best_epoch else "the last epoch"
    sentences = [
        f"Training: {protocol.data.train_images:,} images, {schedule.optimizer} at "
        f"{schedule.learning_rate:g}, weight decay {schedule.weight_decay:g}, batch "
        f"{schedule.batch_size}, {schedule.precision}, augmentation {schedule.augmentation}; "
        f"{epoch} is reported."
    ]
    if training.pretrained:
        sentences.append("Every row starts from pretrained weights.")
    context = Context(training.eps, attack_steps=training.attack_steps)
    usual = [row for row in rows if not row.results.row_options.get(row.name)]
    notes = (part.footnote(context) for row in usual for part in built_in_parts(row.name))
    sentences += filter(None, dict.fromkeys(notes))
    if weight := training.gccs_cross_entropy:
        sentences.append(f"GCCS has cross_entropy={weight:g}, which is not in the paper.")
    return " ".join(sentences)
