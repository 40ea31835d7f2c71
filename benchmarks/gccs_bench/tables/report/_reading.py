"""What a table shows, in plain sentences, and what its reader should do something about."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ...measures import WarningRecord
from .._records import Results
from ._summary import WORST, RowSummary, rows_of

# These warnings concern the libraries' attacks, and the robust accuracy already allows for them.
_ANSWERED = ("stock PGD misleads", "saturated softmax")


def findings(results: Results) -> list[str]:
    """Return the main findings at the first budget. A gain must hold across seeds to be named."""
    if not results.runs:
        return [
            "These figures are optimistic, since the trials were selected on these images. Without "
            "--tune-only, the same command goes on to the test images."
        ]
    worst = {row.name: found[0] for row in rows_of(results) if (found := row.accuracy(WORST))}
    rows = [row for row in rows_of(results) if row.name in worst]
    if not rows:
        return []
    best = max(rows, key=lambda row: worst[row.name])
    threat = results.protocol.threat
    if not worst[best.name]:
        return [f"The attacks succeed on every image at {threat}, so try a smaller --eps."]
    first = f"The robust accuracy (“Worst case”) at {threat} is {worst[best.name]:.1%}."
    if len(rows) > 1:
        leaders = [row for row in rows if worst[row.name] == worst[best.name]]
        first = (
            f"The highest robust accuracy (“Worst case”) at {threat} is {worst[best.name]:.1%}, "
            f"for {_named(leaders)}."
        )
    return [first, *_on_gains(rows, results)]


def actions(results: Results) -> list[str]:
    """Return the warnings that the reader should act on."""
    found = []
    if results.earlier_tuning:
        found.append(
            f"An earlier release tuned these rows: {results.earlier_tuning}. So a gain may not be "
            "a fair comparison. Repeat its gccs table command to measure them again."
        )
    rows = rows_of(results)
    found += [f"{row.label} collapsed ({row.collapsed})." for row in rows if row.collapsed]
    found += results.data_warnings
    return found + list(_on_warnings(results)) + list(_on_caveats(rows))


def _on_gains(rows: list[RowSummary], results: Results) -> Iterator[str]:
    compared = [(row, gain) for row in rows if (gain := row.against_baseline(WORST))]
    if not compared:
        return
    repeated = [(row, gain) for row, gain in compared if row.paired_seeds > 1]
    if not repeated:
        yield (
            "With one seed, a gain may be noise from training, so run --seeds 3 before you "
            "quote one."
        )
        return
    ahead = [row for row, gain in repeated if gain.interval[0] > 0]
    behind = [row for row, gain in repeated if gain.interval[1] < 0]
    unclear = [row for row, gain in repeated if gain.interval[0] <= 0 <= gain.interval[1]]
    clauses = [
        f"{_named(group)} {singular if len(group) == 1 else plural}"
        for group, singular, plural in (
            (ahead, "is ahead", "are ahead"),
            (behind, "is behind", "are behind"),
            (unclear, "is within noise", "are within noise"),
        )
        if group
    ]
    yield f"Against {results.gain_over}, allowing for seeds and images: {'; '.join(clauses)}."


def doubts(results: Results) -> dict[str, dict[str, RowSummary]]:
    """Return the rows whose robust accuracy may be too high, by the kind of warning."""
    by_kind: dict[str, dict[str, RowSummary]] = defaultdict(dict)
    for row, warning in _open_warnings(results):
        by_kind[warning.kind][row.name] = row
    return by_kind


def _open_warnings(results: Results) -> Iterator[tuple[RowSummary, WarningRecord]]:
    for row in (row for view in results.by_eps() for row in rows_of(view)):
        for run in row.runs:
            for warning in run.warnings:
                if warning.kind not in (*_ANSWERED, *run.warned_at_own_budget):
                    yield row, warning


def _on_warnings(results: Results) -> Iterator[str]:
    for kind, rows in doubts(results).items():
        detail = next(
            warning.detail for _, warning in _open_warnings(results) if warning.kind == kind
        )
        yield f"{kind} in {_named(list(rows.values()))}: {detail}"


def _on_caveats(rows: list[RowSummary]) -> Iterator[str]:
    by_text = defaultdict(list)
    for row in rows:
        for text in (*row.notes, *row.caveats):
            by_text[text].append(row)
    for text, concerned in by_text.items():
        whose = "Every row" if 1 < len(concerned) == len(rows) else _named(concerned)
        yield f"{whose}: {text}"


def _named(rows: Sequence[RowSummary]) -> str:
    """Join the rows' labels in a phrase, and quote those that have commas of their own."""
    labels = [f"“{row.label}”" if "," in row.label and rows[1:] else row.label for row in rows]
    if len(labels) == 1:
        return labels[0]
    return f"{', '.join(labels[:-1])} and {labels[-1]}"
