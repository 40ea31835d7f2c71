"""The rows that a command can train: its own, and those that its folder describes in full."""

from dataclasses import replace

from ..defenses import BASELINE, FINE_TUNED, Defense, RowNetwork
from ._plan import TablePlan
from ._records import Results


def trainable_rows(plan: TablePlan, stored: Results) -> dict[str, Defense]:
    """Return this command's rows, and the folder's built-in ones, by name.

    A stored row that has a user's code or a network of its own is left out, since a name in a file
    must never import code or build a network.
    """
    trained = (run.row for run in stored.runs if not run.is_given)
    names = [*stored.tuning, *trained, *stored.pending]
    named = {row.name: row for row in plan.defenses}
    is_given = BASELINE in named or bool(plan.baseline.options)
    has_baseline = is_given or not has_own_network(stored, BASELINE)
    if not has_baseline and any(row.fine_tuned for row in plan.defenses):
        raise ValueError(
            f"Fine-tuned rows start from {BASELINE}, which has its own model or transform in this "
            "folder. Give its options again, or name it in --defenses to train it without them."
        )
    rows = {
        name: _stored_row(name, stored)
        for name in dict.fromkeys(names)
        if not (Defense.names_user_code(name) or has_own_network(stored, name))
    }
    needs_baseline = has_baseline and any(name.endswith(FINE_TUNED) for name in [*names, *named])
    if needs_baseline and (plan.baseline.options or BASELINE not in rows):
        # The baseline goes first, in place of any stored one.
        rows.pop(BASELINE, None)
        rows = {BASELINE: plan.baseline, **rows}
    rows |= named
    return {name: row.started_from(rows.get(BASELINE, plan.baseline)) for name, row in rows.items()}


def stored_network(stored: Results, row: str) -> RowNetwork:
    return RowNetwork.of(stored.row_options.get(row, {}))


def has_own_network(stored: Results, row: str) -> bool:
    """Tell whether a stored row has its own network, so that the table's cannot load it."""
    rows = [row, BASELINE] if row.endswith(FINE_TUNED) else [row]
    return any(stored_network(stored, name) != RowNetwork() for name in rows)


def _stored_row(name: str, stored: Results) -> Defense:
    row = Defense.parse(name).configured(stored.row_options.get(name, {}))
    return replace(row, own_title=next((run.title for run in stored.runs if run.row == name), None))
