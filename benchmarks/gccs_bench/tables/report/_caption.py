"""A table's notes for a paper, whose readers have neither the command nor the full report."""

from collections.abc import Iterable, Iterator, Sequence

from .._records import CLEAN, WORST_CASE, Column, Results
from ._columns import GAIN, PUBLISHED, seeds_text
from ._reading import doubts
from ._summary import has_altered_training_set, measures_of, rows_of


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
    for title in dict.fromkeys(column.title for _, column in _apart(tables, keys)):
        counts = (f"{table.protocol.settings.jsma_images:,}" for table, _ in _apart(tables, keys))
        yield f"{_each(counts)} for {title}"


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
            row for table in tables for found in doubts(table).values() for row in found.values()
        ],
        "With a network of its own:": [row for row in rows if row.has_own("model")],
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
