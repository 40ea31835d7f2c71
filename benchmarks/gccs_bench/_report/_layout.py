"""The table as plain cells and notes, which each format then escapes in its own way."""

from dataclasses import dataclass

from .._results import Json
from .._statistics import Comparison
from ._summary import Row, columns_of, rows_of

TEXT_COLUMNS = 2  # The rest hold numbers.
_BLANK = "–"


@dataclass(frozen=True)
class Layout:
    title: str
    header: list[str]
    cells: list[list[str]]
    marks: list[str]  # About single rows.
    footer: list[str]


def lay_out(results: Json) -> Layout:
    protocol, rows = results["protocol"], rows_of(results)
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
    title = (
        f"{protocol['dataset']}, {protocol['training']['model']}: accuracy in % at L∞ "
        f"{eps_text(protocol['attacks']['eps'])}"
    )
    body = [[cells[key] for key in header] for cells in table]
    return Layout(title, header, body, marks, _footer(protocol, rows))


def eps_text(eps: float) -> str:
    levels = eps * 255
    return f"{round(levels)}/255" if abs(levels - round(levels)) < 1e-9 else f"{eps:.4g}"


def _cells(row: Row, results: Json) -> dict[str, str]:
    first = row.runs[0]
    cells = {
        "Defense": row.title,
        "Setting": (first.get("setting") or "as given") + "*" * row.at_grid_edge,
        "Epochs": str(first.get("epochs", _BLANK)),
        "Published": _BLANK if row.published is None else f"{row.published:.2f}",
    }
    for column, title in columns_of(results).items():
        accuracy = row.accuracy(column)
        cells[title] = _BLANK if accuracy is None else f"{100 * accuracy[0]:.1f}"
        if column == "worst_case":
            cells[title] = "COLLAPSED"
            if accuracy is not None:
                mean, (low, high) = accuracy
                cells[title] = f"{100 * mean:.1f} ({100 * low:.1f}–{100 * high:.1f})"
            cells["Gain on cross-entropy"] = _gain(row.against_baseline(column))
    return cells


def _gain(comparison: Comparison | None) -> str:
    if comparison is None:
        return _BLANK
    low, high = comparison.interval
    return f"{100 * comparison.difference:+.1f} ({100 * low:+.1f}, {100 * high:+.1f})"


def _footer(protocol: Json, rows: list[Row]) -> list[str]:
    attacks, training = protocol["attacks"], protocol["training"]
    schedule = training["schedule"]
    toolkit = {"art": "ART"}.get(attacks["toolkit"], attacks["toolkit"])
    seeds = {", ".join(map(str, row.seeds)) for row in rows}
    seed_text = "; ".join(f"{row.title} {row.seeds}" for row in rows)
    epoch = "the epoch that was best on validation" if training["best_epoch"] else "the last epoch"
    lines = [
        f"Clean: {attacks['test_images']:,} test images. The L∞ attacks share a sample of "
        f"{attacks['images']:,}, at eps {eps_text(attacks['eps'])}. An image counts if it is right "
        f"both clean and attacked. Seeds: {seeds.pop() if len(seeds) == 1 else seed_text}.",
        *(
            _attack_text(name, settings, toolkit, attacks)
            for name, settings in attacks["stock"].items()
        ),
        "Worst case: the images that survive the audit and every L∞ attack here; an upper bound. "
        "Gain: its paired difference from cross-entropy's. Brackets are 95% intervals.",
        f"Training: {protocol['data']['train_images']:,} images, {schedule['optimizer']} at "
        f"{schedule['learning_rate']:g}, weight decay {schedule['weight_decay']:g}, batch "
        f"{schedule['batch_size']}, {schedule['precision']}, augmentation "
        f"{schedule['augmentation']}; {epoch} is reported.",
    ]
    if training["pretrained"]:
        lines[-1] += " Every row starts from pretrained weights."
    if any("pgd-at" in row.name or "trades" in row.name for row in rows):
        lines[-1] += f" Adversarial training takes {training['attack_steps']} steps."
    if any(row.name.startswith("gccs-robust") for row in rows):
        lines[-1] += " Robust GCCS attacks with one step."
    if weight := training["gccs_cross_entropy"]:
        lines[-1] += f" GCCS has cross_entropy={weight:g}, which is not in the paper."
    if protocol["tuning"]["mode"] == "never":
        lines.append("Settings: not tuned.")
    else:
        lines.append(
            "Settings: unless given by name, the best of four by the mean of clean and worst-case "
            "accuracy on a validation split."
        )
    if protocol["preset"]:
        lines.append(
            f"Published: the maximum test accuracy in the GCCS authors' slides for "
            f"{protocol['preset']}. Ours is not chosen on the test images."
        )
    return lines


def _attack_text(name: str, settings: Json, toolkit: str, attacks: Json) -> str:
    targets = "targets drawn at random from the other classes"
    if name == "autoattack":
        return "AutoAttack: the standard version, from pyautoattack."
    if name == "jsma":
        return (
            f"JSMA ({toolkit}): the sample's first {attacks['jsma_images']:,} images, at most "
            f"{settings['budget']} values raised to 1, {targets}. Not part of the worst case."
        )
    start = "random start" if settings["random_start"] else "no random start"
    steps = f"{settings['steps']} steps of {settings['step_size']:.4g}, {start}"
    return f"{name.upper()} ({toolkit}): {steps}, {'untargeted' if name == 'pgd' else targets}."
