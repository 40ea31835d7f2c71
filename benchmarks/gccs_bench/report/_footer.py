"""The notes under a table, which say how its figures were made."""

from ..defenses import Context, built_in_parts
from ..results import CLEAN_TOLERANCE, AttackRecord, Column, Protocol, Results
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
        f"here; an upper bound. Gain: its paired difference from {results.gain_over}'s. Balanced: "
        "the mean over classes. Brackets are 95% intervals.",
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
        lines.append(_tuning_text(protocol))
    if protocol.preset:
        lines.append(
            f"Published: the maximum test accuracy in the GCCS authors' slides for "
            f"{protocol.preset}. Ours is not chosen on the test images."
        )
    return lines


def tuning_footer(protocol: Protocol) -> list[str]:
    return [
        _training_text(protocol, []),
        _tuning_text(protocol),
        "A pick's figures flatter it, since it won on these images. Without --tune-only, the same "
        "command goes on to the test images.",
    ]


def _tuning_text(protocol: Protocol) -> str:
    plan, held = protocol.tuning, protocol.data.validation_images
    factors = ", ".join(f"{factor:g}" for factor in plan.decay_factors)
    texts = {
        "decay": f"the weight decay × {factors}",
        "rate": "three more learning rates",
        "setting": "three more values of its own setting, or else of the learning rate",
        "eps": "three more training eps, or else learning rates",
    }
    length = (
        "as many steps as" if plan.trial_length == 1 else f"{plan.trial_length:.0%} of the steps of"
    )
    repeats = f", and is the mean of {plan.repeats} repeats" * (plan.repeats > 1)
    images = "a validation split"
    if held:
        images = f"{min(held, plan.validation_images):,} images that no run trains on"
    clean = f"{'balanced ' * protocol.training.balanced}clean"
    rule = (
        f"mean of {clean} and worst-case accuracy on {images}, among the trials without a warning, "
        f"if any, and within {100 * CLEAN_TOLERANCE:g} points of the best clean accuracy of those"
    )
    if plan.clean_only:
        rule = f"{clean} accuracy on {images}; no trial was attacked"
    return (
        f"Settings: each row tried {', then '.join(texts[stage] for stage in plan.stages)}. A "
        f"trial takes {length} the real run{repeats}. The pick has the best {rule}."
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
    best = f"the epoch that was {'most robust' if training.robust_epoch else 'best'} on validation"
    epoch, regime = best if training.best_epoch else "the last epoch", training.regime
    sentences = [
        f"Training: {protocol.data.train_images:,} images, {schedule.optimizer} at "
        f"{schedule.learning_rate:g}, weight decay {schedule.weight_decay:g}, batch "
        f"{schedule.batch_size}, {schedule.precision}, augmentation {schedule.augmentation}; "
        f"{epoch} is reported."
    ]
    if regime.imbalance > 1:
        sentences.append(f"The training classes have a long tail of {regime.imbalance:g}:1.")
    if regime.wrong_labels:
        sentences.append(f"{100 * regime.wrong_labels:g}% of the training labels were made wrong.")
    if regime.resample:
        sentences.append("Each seed draws its own training set.")
    if share := training.weight_averaging:
        sentences.append(f"Weights are averaged over {100 * share:g}% of the run.")
    if training.pretrained:
        sentences.append("Every row starts from pretrained weights.")
    context = Context(training.eps, attack_steps=training.attack_steps)
    usual = [row for row in rows if not row.results.row_options.get(row.name)]
    notes = (part.footnote(context) for row in usual for part in built_in_parts(row.name))
    sentences += filter(None, dict.fromkeys(notes))
    if weight := training.gccs_cross_entropy:
        sentences.append(f"GCCS has cross_entropy={weight:g}, which is not in the paper.")
    return " ".join(sentences)
