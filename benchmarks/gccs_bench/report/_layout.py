"""The table as plain cells and notes, which each format then escapes in its own way."""

from dataclasses import dataclass
from statistics import median_low

from ..results import WORST_CASE, Protocol, Results
from ..statistics import Comparison
from ._footer import footer, tuning_footer
from ._summary import Measure, Row, measures_of, rows_of
from ._trade_off import at_least, eps_curves

TEXT_COLUMNS = 2  # The rest hold numbers.
_BLANK = "–"


@dataclass(frozen=True)
class Block:
    """The table at one budget."""

    title: str
    header: list[str]
    cells: list[list[str]]


@dataclass(frozen=True)
class Layout:
    blocks: list[Block]
    marks: list[str]  # About single rows.
    footer: list[str]


def lay_out(results: Results) -> Layout:
    if not results.runs:
        return Layout([_picks(results)], [], tuning_footer(results.protocol))
    numbered: dict[str, int] = {}
    blocks = [_block(view, numbered) for view in results.by_eps()]
    marks, rows = [f"[{at}] {text}" for text, at in numbered.items()], rows_of(results)
    marks += [f"WARNING {text}" for text in results.data_warnings]
    if ends := [f"{r.title} ({', '.join(r.at_grid_ends)})" for r in rows if r.at_grid_ends]:
        marks.append(
            f"* A pick is at an end of its grid, and a wider one may do better: {'; '.join(ends)}."
        )
    if any(row.is_old for row in rows):
        marks.append(_old_protocol_text(results.protocol))
    if audited := [row.title for row in rows if row.has_old_audit]:
        whose = "" if len(audited) == len(rows) else f" of {', '.join(dict.fromkeys(audited))}"
        marks.append(
            f"The worst case{whose} comes from an earlier release's audit, which was weaker and "
            "had no L0. --overwrite reruns the table."
        )
    return Layout(blocks, marks, footer(results, rows))


def _picks(results: Results) -> Block:
    """What there is to say before any test image is used."""
    protocol, curves, table = results.protocol, eps_curves(results), []
    picks = {name: next(filter(one.picked, one.trials)) for name, one in results.tuning.items()}
    level = median_low(best.clean for best in picks.values())
    for name, best in picks.items():
        knobs = {"setting": best.setting, "eps ×": best.eps_factor}
        knobs |= {"rate": best.learning_rate, "decay": best.weight_decay}
        texts = (f"{knob} {value:g}" for knob, value in knobs.items() if value is not None)
        doubt = " (collapsed)" if best.collapsed else " (with a warning)" * bool(best.warnings)
        cells = {"Defense": name + doubt, "Pick": ", ".join(texts)}
        cells |= {
            "Trials": str(len(results.tuning[name].trials)),
            "Clean": f"{100 * best.clean:.1f}",
        }
        if best.worst_case is not None:
            cells["Worst case"] = f"{100 * best.worst_case:.1f}"
        if curves:
            worst = at_least(level, curves.get(name, []))
            figure = _BLANK if worst is None else f"{100 * worst:.1f}"
            cells[f"Worst case, clean ≥ {100 * level:.1f}"] = figure
        table.append(cells)
    title = f"{protocol.dataset}, {protocol.training.model}: validation accuracy in %"
    rows = [list(cells.values()) for cells in table]
    title += f" at {protocol.threat}" * (not protocol.tuning.clean_only)
    return Block(title, list(table[0]), rows)


def _block(results: Results, numbered: dict[str, int]) -> Block:
    protocol, table = results.protocol, []
    for row in rows_of(results):
        cells = _cells(row, results)
        texts = [f"collapsed ({row.collapsed})."] if row.collapsed else row.warnings
        for text in (*texts, *row.caveats):
            cells["Defense"] += (
                f" [{numbered.setdefault(f'{row.title}: {text}', len(numbered) + 1)}]"
            )
        table.append(cells)
    header = [title for title in table[0] if any(cells[title] != _BLANK for cells in table)]
    title = f"{protocol.dataset}, {protocol.training.model}: accuracy in % at {protocol.threat}"
    return Block(title, header, [[cells[key] for key in header] for cells in table])


def _old_protocol_text(protocol: Protocol) -> str:
    if protocol.tuning.mode == "never":
        return "† From an earlier release's protocol. Untuned rows train as they do today."
    return (
        "† From an earlier release's protocol: four short trials of one setting, in which only "
        "cross-entropy had its weight decay tuned. A gain that involves such a row is not a fair "
        "comparison. --overwrite reruns the table under today's protocol."
    )


def _cells(row: Row, results: Results) -> dict[str, str]:
    first = row.runs[0]
    cells = {
        "Defense": row.title + " †" * row.is_old,
        "Setting": (first.setting or "as given") + "*" * bool(row.at_grid_ends),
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
        elif measure.outcomes == WORST_CASE:  # The balanced one, which the gain follows.
            gain = row.against_baseline(Measure(WORST_CASE, title, WORST_CASE))
            cells[f"Gain on {results.gain_over}"] = _gain(gain)
    return cells


def _gain(comparison: Comparison | None) -> str:
    if comparison is None:
        return _BLANK
    low, high = comparison.interval
    return f"{100 * comparison.difference:+.1f} ({100 * low:+.1f}, {100 * high:+.1f})"
