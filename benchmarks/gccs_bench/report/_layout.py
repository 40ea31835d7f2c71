"""The table as plain cells and notes, which each format then escapes in its own way."""

from dataclasses import dataclass

from ..defenses import Context, built_in_parts
from ..results import WORST_CASE, Column, Protocol, Results
from ..statistics import Comparison
from ._summary import Row, measures_of, rows_of

TEXT_COLUMNS = 2  # The rest hold numbers.
_BLANK = "–"


@dataclass(frozen=True)
class Layout:
    title: str
    header: list[str]
    cells: list[list[str]]
    marks: list[str]  # About single rows.
    footer: list[str]


def lay_out(results: Results) -> Layout:
    protocol, rows = results.protocol, rows_of(results)
    table = [_cells(row, results) for row in rows]
    marks: list[str] = []
    for row, cells in zip(rows, table, strict=True):
        texts = [f"collapsed ({row.collapsed})."] if row.collapsed else row.warnings
        first = len(marks) + 1
        marks += [f"[{at}] {row.title}: {text}" for at, text in enumerate(texts, first)]
        cells["Defense"] += "".join(f" [{at}]" for at in range(first, len(marks) + 1))
    header = [title for title in table[0] if any(cells[title] != _BLANK for cells in table)]
    if any(row.at_grid_edge for row in rows):
        marks.append("* The pick is at an end of its grid; a wider grid might do better.")
    title = f"{protocol.dataset}, {protocol.training.model}: accuracy in % at {protocol.threat}"
    body = [[cells[key] for key in header] for cells in table]
    return Layout(title, header, body, marks, _footer(results, rows))


def _cells(row: Row, results: Results) -> dict[str, str]:
    first = row.runs[0]
    cells = {
        "Defense": row.title,
        "Setting": (first.setting or "as given") + "*" * row.at_grid_edge,
        "Epochs": _BLANK if first.epochs is None else str(first.epochs),
        "Published": _BLANK if row.published is None else f"{row.published:.2f}",
    }
    for measure in measures_of(results):
        title, accuracy = measure.title, row.accuracy(measure)
        cells[title] = _BLANK if accuracy is None else f"{100 * accuracy[0]:.1f}"
        if measure.key == WORST_CASE:
            cells[title] = "COLLAPSED"
            if accuracy is not None:
                mean, (low, high) = accuracy
                cells[title] = f"{100 * mean:.1f} ({100 * low:.1f}–{100 * high:.1f})"
            cells["Gain on cross-entropy"] = _gain(row.against_baseline(measure))
    return cells


def _gain(comparison: Comparison | None) -> str:
    if comparison is None:
        return _BLANK
    low, high = comparison.interval
    return f"{100 * comparison.difference:+.1f} ({100 * low:+.1f}, {100 * high:+.1f})"


def _footer(results: Results, rows: list[Row]) -> list[str]:
    protocol = results.protocol
    attacks, norm = protocol.attacks, protocol.threat.norm
    seeds = {", ".join(map(str, row.seeds)) for row in rows}
    seed_text = "; ".join(f"{row.title} {row.seeds}" for row in rows)
    lines = [
        f"Clean: {attacks.test_images:,} test images. The {norm.symbol} attacks share a sample of "
        f"{attacks.images:,}, at eps {norm.budget_text(attacks.eps)}. An image counts if it is "
        f"right both clean and attacked. Seeds: {seeds.pop() if len(seeds) == 1 else seed_text}.",
        *(_attack_text(column, protocol) for column in results.columns),
        f"Worst case: the images that survive the audit and every {norm.symbol} attack here; an "
        "upper bound. Gain: its paired difference from cross-entropy's. Brackets are 95% "
        "intervals.",
        _training_text(protocol, rows),
    ]
    if protocol.tuning.mode == "never":
        lines.append("Settings: not tuned.")
    else:
        lines.append(
            "Settings: unless given by name, the best of four by the mean of clean and worst-case "
            "accuracy on a validation split."
        )
    if protocol.preset:
        lines.append(
            f"Published: the maximum test accuracy in the GCCS authors' slides for "
            f"{protocol.preset}. Ours is not chosen on the test images."
        )
    return lines


def _attack_text(column: Column, protocol: Protocol) -> str:
    if not column.has_own_budget:
        return f"{column.label}: {column.description}."
    return (
        f"{column.label}: the sample's first {protocol.attacks.jsma_images:,} images, "
        f"{column.description}. Not part of the worst case."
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
    notes = (part.footnote(context) for row in rows for part in built_in_parts(row.name))
    sentences += filter(None, dict.fromkeys(notes))
    if weight := training.gccs_cross_entropy:
        sentences.append(f"GCCS has cross_entropy={weight:g}, which is not in the paper.")
    return " ".join(sentences)
