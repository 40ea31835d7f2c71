"""Training and attacking every row of a robustness table. docs/table.md has the protocol."""

from ._evaluation import AttackPlan
from ._folder import digest
from ._given import GivenFile
from ._knobs import DEFAULT_STAGES, STAGES, needs_tuning
from ._runner import Table, run_table
from ._tuning import STORED_PICKS, StoredPicks

__all__ = [
    "DEFAULT_STAGES",
    "STAGES",
    "STORED_PICKS",
    "AttackPlan",
    "GivenFile",
    "StoredPicks",
    "Table",
    "digest",
    "needs_tuning",
    "run_table",
]
