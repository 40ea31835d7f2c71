"""The notes under a table, which say how its figures were made."""

from collections.abc import Iterator

from ...experiment import Regime, Training, TuningPlan, flag_name
from .._moot_options import flags_without_effect
from .._records import WORST_CASE, Results
from ._summary import WORST, RowSummary, measures_of


def footer(results: Results, rows: list[RowSummary]) -> list[str]:
    """Return the notes on the images, the attacks, the columns and the settings."""
    settings, threat = results.protocol.settings, results.protocol.threat
    seeds = {", ".join(map(str, row.seeds)) for row in rows}
    by_row = "; ".join(f"{row.label} {row.seeds}" for row in rows)
    drawn = "the first" if settings.sample == "first" else "a random sample of"
    lines = [
        f"Clean accuracy is on {settings.test_images:,} test images, and {drawn} "
        f"{settings.attack_images:,} are attacked at {threat}. An image counts only if it is "
        "classified correctly both before and after an attack. "
        f"Seeds: {seeds.pop() if len(seeds) == 1 else by_row}.",
        *_attack_notes(results),
        " ".join(_column_notes(results, rows)),
    ]
    for row in rows:
        if row.is_given:
            facts = [
                f"{row.label} is as given, and was not trained here.",
                *row.runs[0].given_input,
            ]
            lines.append(" ".join(facts))
    if all(row.is_given for row in rows):
        return lines
    if settings.eps[1:]:
        lines.append(
            f"The models are the same at every eps. They were trained and tuned for {threat}, and "
            "the step sizes above are for that eps too."
        )
    return lines + settings_notes(results)


def settings_notes(results: Results) -> list[str]:
    """Return the settings of training and of tuning that were in effect."""
    settings, data = results.protocol.settings, results.protocol.data
    training = f"Training on {data.train_images:,} images: {_in_effect(Training, results)}."
    if results.earlier_tuning:
        return [
            training,
            f"An earlier release tuned these rows, and there {results.earlier_tuning}. A gain may "
            "not be a fair comparison.",
        ]
    if not results.tuning:
        return [training, "The hyperparameters were not tuned."]
    rule = "the best clean accuracy on validation images; no trial was attacked"
    if not settings.tune_for_clean:
        floor = next(iter(results.tuning.values())).clean_floor or 0
        rule = (
            "the best robust accuracy plus a quarter of its clean accuracy, on validation images. "
            f"Its clean accuracy must be at least {floor:.1%}, or a little less if it has the "
            "learning rate and weight decay of a more robust defense"
        )
    return [training, f"Tuning: {_in_effect(TuningPlan, results)}. The selected trial has {rule}."]


def _in_effect(section: type[Training | TuningPlan], results: Results) -> str:
    """List a section's settings under their flags' names, without those that did nothing."""
    unused, texts = {"eps", "norm", "tuning", *flags_without_effect(results)}, []
    for name, value in section.of(results.protocol.settings):
        is_default = value == section.model_fields[name].default
        is_off = is_default and (not value or name in Regime.model_fields)
        if is_off or (flag := flag_name(name)) in unused:
            continue
        if isinstance(value, bool):
            texts.append(flag if value else f"no-{flag}")
        else:
            parts = value if isinstance(value, tuple) else [value]
            shown = (f"{part:g}" if isinstance(part, float) else str(part) for part in parts)
            texts.append(f"{flag} {','.join(shown)}")
    return "; ".join(texts)


def _attack_notes(results: Results) -> Iterator[str]:
    for column in results.columns:
        text = f"{column.label}: {column.description}."
        if column.has_own_budget:
            text += (
                f" It attacks the first {results.protocol.settings.jsma_images:,} images of the "
                "sample, and is not part of the worst case."
            )
        if any(column.worst_case in run.outcomes for run in results.runs):
            text += f" “Worst case, {column.norm}” combines it with the audit at its budget."
        yield text


def _column_notes(results: Results, rows: list[RowSummary]) -> Iterator[str]:
    """Explain the columns that this table has figures in."""
    settings, symbol = results.protocol.settings, results.protocol.threat.norm.symbol
    if any(WORST_CASE in run.outcomes for run in results.runs):
        yield (
            "“Worst case” is the robust accuracy: the share of images that withstand the audit "
            f"(effort: {settings.effort}) and every {symbol} attack here. It is an upper bound. "
            "Brackets hold 95% intervals."
        )
    if any(row.against_baseline(WORST) for row in rows):
        yield f"“Gain” is its paired difference from that of {results.gain_over}."
    if any(
        row.mean(measure) for row in rows for measure in measures_of(results) if measure.balanced
    ):
        yield "“Balanced” is the mean over the classes."
    if any(row.published for row in rows):
        yield (
            "“Published” is the highest test accuracy in the GCCS authors' slides for "
            f"{settings.preset}. Ours is not selected on the test images."
        )
