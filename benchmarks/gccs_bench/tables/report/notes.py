"""The full table and the short one, with the notes that say how their figures were made."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from ...measures import Comparison
from ...options.parsing import flag_name, value_text
from ...options.sections import Regime, Training, TuningPlan
from ...rendering.tables import BLANK, TextTable, filled_columns
from ..plan import flags_without_effect
from ..records import CLEAN, WORST_CASE, Column, Results
from .columns import (
    GAIN,
    PUBLISHED,
    accuracy_cell,
    gain_scope,
    main_keys,
    main_table,
    published_text,
    seeds_text,
    title,
)
from .summary import WORST, RowSummary, doubts, has_altered_training_set, measures_of, rows_of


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
    for row in (row for row in rows if row.is_given):
        origin = f"{row.label} is as given, and was not trained here."
        lines.append(" ".join([origin, *row.runs[0].given_input]))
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
            f"An earlier release tuned these defenses, and there {results.earlier_tuning}. A gain "
            "may not be a fair comparison.",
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
            texts.append(f"{flag} {value_text(value)}")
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
    balanced = [measure for measure in measures_of(results) if measure.balanced]
    if any(row.mean(measure) for row in rows for measure in balanced):
        yield "“Balanced” is the mean over the classes."
    if any(row.published for row in rows):
        yield (
            "“Published” is the highest test accuracy in the GCCS authors' slides for "
            f"{settings.preset}. Ours is not selected on the test images."
        )


@dataclass(frozen=True)
class FullTable:
    tables: list[TextTable]  # One for each budget.
    marks: list[str]  # About single rows.
    footer: list[str]


def full_table(results: Results) -> FullTable:
    if not results.runs:
        return FullTable([selection_table(results)], [], settings_notes(results))
    numbered: dict[str, int] = {}
    tables = [_at_one_budget(view, numbered) for view in results.by_eps()]
    marks, rows = [f"[{number}] {text}" for text, number in numbered.items()], rows_of(results)
    marks += [f"WARNING {text}" for text in results.data_warnings]
    if ends := [f"{r.label} ({', '.join(r.at_grid_ends)})" for r in rows if r.at_grid_ends]:
        marks.append(
            "* A selected value is the smallest or largest that was tried, so one beyond it may do "
            f"better: {'; '.join(ends)}."
        )
    return FullTable(tables, marks, footer(results, rows))


def short_tables(results: Results, keys: Sequence[str] = ()) -> list[TextTable]:
    """Return the tables that the terminal and the page show first, without intervals."""
    if not results.runs:
        return [selection_table(results)]
    tables = (
        main_table(view, keys or main_keys(view, with_gain=True)) for view in results.by_eps()
    )
    return [table for table in tables if len(table.columns) > 1]


def selection_table(results: Results) -> TextTable:
    """Return the table of selected trials, which is all there is after --tune-only."""
    protocol, table = results.protocol, []
    for name, tuning in results.tuning.items():
        best = tuning.selected
        values = {"setting": best.setting, "eps ×": best.eps_factor}
        values |= {"learning rate": best.learning_rate, "weight decay": best.weight_decay}
        texts = (f"{label} {value:g}" for label, value in values.items() if value is not None)
        cells = {
            "Defense": f"{name} (collapsed)" if best.collapsed else name,
            "Selected": ", ".join(texts),
            "Trials": str(len(tuning.trials)),
            "Clean": f"{100 * best.clean:.1f}",
        }
        if best.worst_case is not None:
            cells[WORST.title] = f"{100 * best.worst_case:.1f}"
        table.append(cells)
    heading = f"{protocol.dataset}, {protocol.settings.model}: validation accuracy in %"
    if not protocol.settings.tune_for_clean:
        heading += f" at {protocol.threat}"
    return TextTable(heading, filled_columns(table), text_columns=2, stressed=WORST.title)


def _at_one_budget(results: Results, numbered: dict[str, int]) -> TextTable:
    table = []
    for row in rows_of(results):
        cells = _cells(row, results)
        faults = [f"collapsed ({row.collapsed})."] if row.collapsed else row.warnings
        texts = [*faults, *row.caveats]
        if options := ", ".join(f"{key}={value}" for key, value in row.own_options.items()):
            texts.append(f"options {options}.")
        marks = [f"{row.label}: {text}" for text in texts]
        for mark in (*marks, *(text[0].upper() + text[1:] for text in row.notes)):
            cells["Defense"] += f" [{numbered.setdefault(mark, len(numbered) + 1)}]"
        table.append(cells)
    return TextTable(title(results), filled_columns(table), text_columns=2, stressed=WORST.title)


def _gain_heading(results: Results) -> str:
    scope = gain_scope(results)
    covered = "test images only" if scope == "one seed" else "seeds and test images"
    return f"Gain on {results.gain_over}, {scope} (interval over {covered})"


def _cells(row: RowSummary, results: Results) -> dict[str, str]:
    first = row.runs[0]
    cells = {
        "Defense": row.label,
        "Setting": (first.setting or "as given") + ("*" if row.at_grid_ends else ""),
        "Epochs": BLANK if first.epochs is None else str(first.epochs),
        "Published": published_text(row),
    }
    for measure in measures_of(results):
        cells[measure.title] = accuracy_cell(row, measure).text
        if measure == WORST and (accuracy := row.accuracy(measure)):
            low, high = accuracy[1]
            cells[measure.title] += f" ({100 * low:.1f}–{100 * high:.1f})"
        elif measure.outcomes == WORST_CASE and measure.balanced:  # The gain follows it.
            cells[_gain_heading(results)] = _gain(row.against_baseline(WORST))
    return cells


def _gain(comparison: Comparison | None) -> str:
    if comparison is None:
        return BLANK
    low, high = comparison.interval
    return f"{100 * comparison.difference:+.1f} ({100 * low:+.1f}, {100 * high:+.1f})"


def caption(tables: Sequence[Results], keys: Sequence[str]) -> str:
    """Return the caption of tables that stand side by side. Differing values are in that order."""
    counts = [[len(row.seeds) for row in rows_of(table)] for table in tables]
    seeds = f"Mean ± standard deviation over {_each(map(seeds_text, counts))}"
    sentences = [
        seeds if max(map(max, counts)) > 1 else "One seed",
        f"Test images: {', '.join(_images(tables, keys))}",
        *_definitions(tables, keys),
    ]
    if any(map(has_altered_training_set, tables)):
        sentences.append(f"Training images: {_each(map(_training_images, tables))}")
    return " ".join(f"{sentence}." for sentence in (*sentences, *_cautions(tables)))


def _each(values: Iterable[str]) -> str:
    texts = list(values)
    return texts[0] if len(set(texts)) == 1 else " / ".join(texts)


def _images(tables: Sequence[Results], keys: Sequence[str]) -> Iterator[str]:
    sizes = [table.protocol.settings for table in tables]
    if CLEAN in keys:
        yield f"{_each(f'{size.test_images:,}' for size in sizes)} clean"
    first = {"first": "the first ", "random": ""}
    yield f"{_each(f'{first[size.sample]}{size.attack_images:,}' for size in sizes)} attacked"
    for heading in dict.fromkeys(column.title for _, column in _apart(tables, keys)):
        counts = (f"{table.protocol.settings.jsma_images:,}" for table, _ in _apart(tables, keys))
        yield f"{_each(counts)} for {heading}"


def _apart(tables: Sequence[Results], keys: Sequence[str]) -> list[tuple[Results, Column]]:
    """Return the attacks with a budget of their own that are shown, or whose worst case is."""
    return [
        (table, column)
        for table in tables
        for column in table.columns
        if column.has_own_budget and {column.name, column.worst_case} & set(keys)
    ]


def _definitions(tables: Sequence[Results], keys: Sequence[str]) -> Iterator[str]:
    described = set()
    for key in keys:
        columns = [column for table in tables for column in table.columns if column.name == key]
        # They differ where eps does, and a caption has no room for each.
        if len({column.description for column in columns}) == 1:
            described.add(key)
            yield f"{columns[0].title}: {columns[0].description}"
    apart = _apart(tables, keys)
    budgets = (f"{table.protocol.stock[column.name]['budget']:g}" for table, column in apart)
    if any(column.name not in described for _, column in apart):
        yield f"{apart[0][1].norm}: a budget of {_each(budgets)} values"
    shown = [measure for table in tables for measure in measures_of(table) if measure.key in keys]
    if apart or any(measure.outcomes == WORST_CASE for measure in shown):
        yield "Worst case: robust accuracy under an ensemble of attacks in that norm"
    if any(measure.balanced for measure in shown):
        yield "Balanced: the mean over classes"
    if GAIN in keys:
        baselines = dict.fromkeys(table.gain_over for table in tables)
        yield f"Gain: in the worst case, over {' / '.join(baselines)}"
    if PUBLISHED in keys and any(row.published for table in tables for row in rows_of(table)):
        yield "Published: the maximum test accuracy that the GCCS authors report"


def _training_images(results: Results) -> str:
    settings, parts = results.protocol.settings, [f"{results.protocol.data.train_images:,}"]
    if settings.imbalance > 1:
        parts.append(f"a long tail of {settings.imbalance:g}:1")
    if settings.wrong_labels:
        parts.append(f"{100 * settings.wrong_labels:g}% wrong labels")
    return ", ".join(parts)


def _cautions(tables: Sequence[Results]) -> Iterator[str]:
    rows = [row for table in tables for row in rows_of(table)]
    groups = {
        "The robust accuracy may be lower still for": [
            row for table in tables for doubted in doubts(table).values() for row in doubted
        ],
        "With a network of its own:": [row for row in rows if row.network.model],
        "Not trained here:": [row for row in rows if row.is_given],
        "Not trained or tuned like the other rows:": [row for row in rows if row.caveats],
        "Collapsed in training:": [row for row in rows if row.collapsed],
    }
    for text, group in groups.items():
        if labels := dict.fromkeys(row.label for row in group):
            is_all = 1 < len(labels) == len({row.label for row in rows})
            yield f"{text} {'every row' if is_all else '; '.join(labels)}"
    if any(table.earlier_tuning for table in tables) or any(row.notes for row in rows):
        yield "An earlier release measured some rows, so this may not be a fair comparison"
    if kinds := dict.fromkeys(warning.kind for table in tables for warning in table.data_warnings):
        yield f"Faults in the data: {', '.join(kinds)}"
