"""Training and attacking every row of a robustness table. docs/table.md has the protocol."""

from ._evaluation import AttackPlan
from ._folder import digest
from ._given import GivenFile
from ._runner import Table, run_table
from ._tuning import STORED_PICKS, StoredPicks

__all__ = [
    "STORED_PICKS",
    "AttackPlan",
    "GivenFile",
    "StoredPicks",
    "Table",
    "digest",
    "run_table",
]
