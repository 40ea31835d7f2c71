"""Several models in one `gccs audit`: paired differences, and a transfer matrix."""

import json
import re
from dataclasses import asdict, dataclass
from itertools import combinations
from pathlib import Path

from gccs_plugin.storage.files import write_atomically

from ..auditing import AuditReport, Findings, starts_with, transfer_matrix
from ..output_files import keep_copies
from ..plain_text import one_line
from ..statistics import Comparison, in_points, paired_difference
from ..user_models import Audited

_FILE, _FORMAT, _FORMAT_VERSION = "comparison.json", "gccs-audit-comparison", 1
_LONGEST_NAME = 60


def folder_names(models: list[Audited]) -> list[str]:
    names = (re.sub(r"[^\w.-]+", "-", one.opened.name)[-_LONGEST_NAME:] for one in models)
    return [f"{number}-{name.strip('.-')}" for number, name in enumerate(names, 1)]


def prepare_comparison(folder: Path, overwrite: bool) -> None:
    is_ours = starts_with(folder / _FILE, f'{{"format": "{_FORMAT}"')
    if (folder / _FILE).exists() and not (is_ours or overwrite):
        raise ValueError(f"{folder} has a {_FILE} that no audit wrote. Choose another folder.")


@dataclass(frozen=True)
class Difference:
    """The second model's accuracies minus the first's. Models are numbered from 1."""

    first: int
    second: int
    clean: Comparison
    robust: Comparison


@dataclass(frozen=True)
class AtOneBudget:
    norm: str
    eps: float
    differences: list[Difference]
    transfer: list[list[float | None]]  # The diagonal has the worst cases.

    @classmethod
    def of(cls, models: list[Audited], reports: list[AuditReport]) -> "AtOneBudget":
        differences = [
            Difference(
                first,
                second,
                paired_difference(later.correct, earlier.correct),
                paired_difference(later.survived, earlier.survived),
            )
            for (first, earlier), (second, later) in combinations(enumerate(reports, 1), 2)
        ]
        options = models[0].options
        batches = [one.images.batches(options.batch_size) for one in models]
        transfer = transfer_matrix([one.model for one in models], batches, reports, options.seed)
        for at, report in enumerate(reports):
            transfer[at][at] = report.robust
        return cls(reports[0].norm, reports[0].eps, differences, transfer)

    def __str__(self) -> str:
        lines = [f"Paired differences at {self.norm} eps {self.eps:.4g}, in points, 95% intervals"]
        lines += [
            f"{one.second} minus {one.first}   clean {in_points(one.clean)}, "
            f"worst case {in_points(one.robust)}"
            for one in self.differences
        ]
        lines += ["", "Transfer: each column's accuracy on examples made for each row's model"]
        lines.append("    " + "".join(f"{at:>8}" for at in range(1, len(self.transfer) + 1)))
        for number, row in enumerate(self.transfer, 1):
            cells = ("–" if share is None else f"{share:.1%}" for share in row)
            lines.append(f"{number:<4}" + "".join(f"{cell:>8}" for cell in cells))
        return "\n".join(lines)


@dataclass(frozen=True)
class ModelComparison:
    models: list[str]
    folders: list[str]
    budgets: list[AtOneBudget]

    @classmethod
    def of(cls, models: list[Audited], found: list[Findings]) -> "ModelComparison":
        by_budget = zip(*(findings.reports for findings in found), strict=True)
        budgets = [AtOneBudget.of(models, list(reports)) for reports in by_budget]
        return cls([one.opened.name for one in models], folder_names(models), budgets)

    def save(self, folder: Path, overwrite: bool) -> Path:
        prepare_comparison(folder, overwrite)
        if (folder / _FILE).exists() and not overwrite:
            keep_copies(folder, [_FILE])
        record = {"format": _FORMAT, "format_version": _FORMAT_VERSION, **asdict(self)}
        write_atomically(folder / _FILE, f"{json.dumps(record)}\n".encode())
        return folder / _FILE

    def __str__(self) -> str:
        names = (f"{number:<4}{one_line(name)}" for number, name in enumerate(self.models, 1))
        return "\n\n".join(["\n".join(names), *map(str, self.budgets)])
