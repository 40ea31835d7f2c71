"""The robustness audit. docs/method.md describes the cascade, and docs/audit.md the warnings."""

from ._api import (
    audit,
    audit_as_it_is,
    audit_for_a_side_figure,
    audit_with_examples,
    curve,
    distances,
)
from ._audit import Audit
from ._batches import Chunks
from ._stages import Journal
from ._targets import Targets
from ._toolkits import as_art_attack, as_torchattack
from ._transfer import transfer_matrix
from .attacking.gradient import ascend_margin
from .attacking.model import ModelUnderAttack
from .attacking.schedule import DEFAULT_EFFORT, EFFORTS, StepSchedule
from .attacking.search import Search
from .diagnosing import input_check
from .reporting.distances import DistanceReport
from .reporting.files import prepare_folder, starts_with
from .reporting.findings import Findings
from .reporting.loading import load_audit
from .reporting.provenance import Provenance, preprocessing_record
from .reporting.report import AuditReport, compare

__all__ = [
    "DEFAULT_EFFORT",
    "EFFORTS",
    "Audit",
    "AuditReport",
    "Chunks",
    "DistanceReport",
    "Findings",
    "Journal",
    "ModelUnderAttack",
    "Provenance",
    "Search",
    "StepSchedule",
    "Targets",
    "as_art_attack",
    "as_torchattack",
    "ascend_margin",
    "audit",
    "audit_as_it_is",
    "audit_for_a_side_figure",
    "audit_with_examples",
    "compare",
    "curve",
    "distances",
    "input_check",
    "load_audit",
    "prepare_folder",
    "preprocessing_record",
    "starts_with",
    "transfer_matrix",
]
