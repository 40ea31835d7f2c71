"""The searches on digits that ship with the package, and keep the default table quick.

Each is the results.json of a `--tune-only` run. `studies/store_picks.py` renews them.
"""

from collections.abc import Sequence
from pathlib import Path

from ...defenses import Defense
from .._keys import same_loss, training_key, tuning_key
from .._records import Protocol, Tuning
from .._results_file import RESULTS_RECORD

SHIPPED_FOLDER = Path(__file__).with_name("shipped")


def shipped_searches(
    protocol: Protocol, rows: Sequence[Defense], baseline: Defense
) -> list[dict[str, Tuning]]:
    """Return these rows' part of each shipped search with this table's settings.

    The smallest search comes first.
    """
    if protocol.settings.tuning != "stored":
        return []
    searches = []
    shipped = [RESULTS_RECORD.read(path) for path in SHIPPED_FOLDER.glob("*.json")]
    for results in sorted(shipped, key=lambda record: len(record.tuning)):
        if _trial_settings(results.protocol) != _trial_settings(protocol):
            continue
        usable = {
            row.name
            for row in (baseline, *rows)
            if row.name in results.tuning and not row.options and same_loss(row, results)
        }
        kept = (row for row in rows if not row.fine_tuned or baseline.name in usable)
        searches.append({row.name: results.tuning[row.name] for row in kept if row.name in usable})
    return searches


def _trial_settings(protocol: Protocol) -> dict[str, object]:
    return training_key(protocol) | tuning_key(protocol) | {"tuning": "stored"}
