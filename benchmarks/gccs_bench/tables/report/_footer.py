"""The notes under a table, which say how its figures were made."""

from ...defenses import Context, built_in_parts
from .._records import Column, Protocol, Results
from ._summary import RowSummary


def footer(results: Results, rows: list[RowSummary]) -> list[str]:
    protocol = results.protocol
    settings, threat = protocol.settings, protocol.threat
    seeds = {", ".join(map(str, row.seeds)) for row in rows}
    seed_text = "; ".join(f"{row.label} {row.seeds}" for row in rows)
    drawn = "the first" if settings.sample == "first" else "a sample of"
    lines = [
        f"Clean: {settings.test_images:,} test images. The {threat.norm.symbol} attacks share "
        f"{drawn} {settings.attack_images:,}, at eps {threat.norm.budget_text(threat.eps)}. An "
        "image counts if it is right both clean and attacked. "
        f"Seeds: {seeds.pop() if len(seeds) == 1 else seed_text}.",
        *(_attack_text(column, protocol, rows) for column in results.columns),
        f"Worst case: the images that survive the audit (effort: {settings.effort}) and every "
        f"{threat.norm.symbol} attack here; an upper bound. Gain: its paired difference from "
        f"{results.gain_over}'s. Balanced: the mean over classes. Brackets are 95% intervals.",
    ]
    trained = [row for row in rows if not row.is_given]
    if trained:
        lines.append(_training_text(protocol, trained))
    for row in rows:
        if row.is_given:
            lines.append(
                " ".join(
                    [
                        f"{row.label} is as given: it was not trained or tuned here.",
                        *row.runs[0].given_input,
                    ]
                )
            )
    if not trained:
        return lines
    if settings.eps[1:]:
        lines.append(
            f"Each block attacks the same models. They were trained and tuned for {threat}, and "
            "step sizes above are for that budget too."
        )
    lines.append(_tuning_text(results))
    if any(row.published for row in rows):
        lines.append(
            f"Published: the maximum test accuracy in the GCCS authors' slides for "
            f"{settings.preset}. Ours is not chosen on the test images."
        )
    return lines


def tuning_footer(results: Results) -> list[str]:
    return [_training_text(results.protocol, []), _tuning_text(results)]


def _tuning_text(results: Results) -> str:
    settings = results.protocol.settings
    if results.earlier_tuning:
        return (
            f"Settings: tuned by an earlier release, in which {results.earlier_tuning}. So a gain "
            "may not be a fair comparison."
        )
    if not results.tuning:
        return "Settings: not tuned."
    factors = ", ".join(f"{factor:g}" for factor in settings.decay_factors)
    stages = {
        "decay": f"the weight decay × {factors}",
        "rate": "three more learning rates",
        "setting": "three more values of its own setting, or else of the learning rate",
        "eps": "three more training eps, or else learning rates",
        "shared": "the other rows' best learning rates and decays, or else some near its own",
    }
    length = "as many steps as"
    if settings.trial_length < 1:
        length = f"{settings.trial_length:.0%} of the steps of"
    repeats = ""
    if settings.trial_repeats > 1:
        repeats = f", and is the mean of {settings.trial_repeats} repeats"
    return (
        f"Settings: each row tried {', then '.join(stages[one] for one in settings.tune)}. A "
        f"trial takes {length} the real run{repeats}. {_selection_text(results)}"
    )


def _selection_text(results: Results) -> str:
    settings, held = results.protocol.settings, results.protocol.data.validation_images
    images = "validation images"
    if held:
        images = f"{min(held, settings.validation_images):,} images that no run trains on"
    clean = "balanced clean accuracy" if settings.balanced else "clean accuracy"
    if settings.tune_for_clean:
        return f"The selected one has the best {clean} on {images}; no trial was attacked."
    floor = next(iter(results.tuning.values())).clean_floor or 0
    return (
        f"The selected one has the best worst case plus a quarter of its {clean}, on {images}. "
        f"All rows have the same floor on {clean}, {floor:.1%}, and may go a little below it "
        "only at the learning rate and decay of a row that leads them."
    )


def _attack_text(column: Column, protocol: Protocol, rows: list[RowSummary]) -> str:
    if not column.has_own_budget:
        return f"{column.label}: {column.description}."
    text = (
        f"{column.label}: the sample's first {protocol.settings.jsma_images:,} images, "
        f"{column.description}. Not part of the worst case."
    )
    if any(column.worst_case in run.outcomes for row in rows for run in row.runs):
        text += (
            f" Worst case, {column.norm}: those that survive both it and the audit at that budget."
        )
    return text


def _training_text(protocol: Protocol, rows: list[RowSummary]) -> str:
    training = protocol.settings
    epoch = "the last epoch"
    if training.best_epoch:
        best = "most robust" if training.best_robust_epoch else "best"
        epoch = f"the epoch that was {best} on validation"
    sentences = [
        f"Training: {protocol.data.train_images:,} images, {training.optimizer} at "
        f"{training.learning_rate:g}, weight decay {training.weight_decay:g}, batch "
        f"{training.batch_size}, {training.precision}, augmentation {training.augmentation}; "
        f"{epoch} is reported."
    ]
    if training.solved_head:
        sentences.append("Every row starts from the head that ridge regression gives.")
    if training.gccs_target == "narrow":
        sentences.append("GCCS has the narrow target for many classes, not the published one.")
    if training.imbalance > 1:
        sentences.append(f"The training classes have a long tail of {training.imbalance:g}:1.")
    if training.wrong_labels:
        sentences.append(
            f"{100 * training.wrong_labels:g}% of the training labels were made wrong."
        )
    if training.resample:
        sentences.append("Each seed draws its own training set.")
    if share := training.weight_averaging:
        sentences.append(f"Weights are averaged over {100 * share:g}% of the run.")
    if training.train_attack_mode == "train":
        sentences.append("PGD-AT and N-FGSM attack the network in train mode.")
    if training.pretrained:
        sentences.append("Every row starts from pretrained weights.")
    context = Context(training.training_eps, attack_steps=training.train_attack_steps)
    usual = [row for row in rows if not row.results.row_options.get(row.name)]
    notes = (part.footnote(context) for row in usual for part in built_in_parts(row.name))
    sentences += filter(None, dict.fromkeys(notes))
    if weight := training.gccs_cross_entropy:
        sentences.append(f"GCCS has cross_entropy={weight:g}, which is not in the paper.")
    return " ".join(sentences)
