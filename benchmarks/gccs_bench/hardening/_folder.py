"""The folder that hardening writes: its results, and the work that lets it resume."""

import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import safetensors.torch
from torch import Tensor

from ..auditing import Findings, Journal, prepare_folder
from ..output_files import OutputFiles, keep_copies
from ..training import History, history_figure, history_table
from ._report import HardeningReport
from ._subject import Subject

WEIGHTS, CHECKPOINT = "weights.safetensors", "checkpoint.safetensors"
_RECORD, _PAGE, _TABLE, _FIGURE = "hardening.json", "report.html", "history.csv", "history.png"
_FILES = WEIGHTS, CHECKPOINT, _RECORD, _PAGE, _TABLE, _FIGURE
_AUDITS = "before", "after"


@dataclass(frozen=True)
class HardeningFolder:
    path: Path
    overwrite: bool

    @property
    def files(self) -> OutputFiles:
        return OutputFiles(self.path)

    def check(self, target: str) -> None:
        """Refuse, before any work, whatever would cost the user a file."""
        if self.path.is_file():
            raise ValueError(f"--out must name a folder; {self.path} is a file.")
        given = Path(target).expanduser().resolve()
        if any(given.is_relative_to((self.path / name).resolve()) for name in _FILES + _AUDITS):
            raise ValueError(f"--out {self.path} would replace {target}. Choose another folder.")
        if self.overwrite:
            return
        if (self.path / WEIGHTS).exists():
            raise ValueError(
                f"{self.path / WEIGHTS} exists. Change --out, or pass --overwrite to replace it."
            )
        self.files.refuse_foreign(_FILES)
        for name in _AUDITS:
            if (self.path / name).exists():
                prepare_folder(self.path / name)

    def work(self, key: str) -> Path:
        return self.path / "work" / key

    def save(
        self, report: HardeningReport, subject: Subject, weights: dict[str, Tensor] | None
    ) -> str:
        """The weights come last, so that a run which is killed here can still resume."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._set_earlier_run_aside()
        for name, findings in zip(_AUDITS, (report.before, report.after), strict=True):
            if findings:
                Findings([findings]).save(self.path / name, self.overwrite)
        self._write_history(report.history)
        self.files.write(_RECORD, report.to_json().encode())
        self.files.write(_PAGE, report.page().encode())
        if weights is None:
            return f"Wrote {self.path / _PAGE}, and no weights."
        if subject.audited.opened.origin:
            with TemporaryDirectory(dir=self.path, prefix=".") as scratch:
                subject.save_checkpoint(path := Path(scratch, CHECKPOINT))
                self.files.write(CHECKPOINT, path.read_bytes())
        self.files.write(WEIGHTS, safetensors.torch.save(weights, {"format": "pt"}))
        return f"Wrote {self.path / WEIGHTS} and {self.path / _PAGE}"

    def discard_work(self, journal: Journal) -> None:
        journal.discard()
        for work in self.path.glob("work/*"):
            if work.is_dir() and re.fullmatch("hardening-[0-9a-f]{12}", work.name):
                shutil.rmtree(work)
        with suppress(OSError):
            (self.path / "work").rmdir()

    def _write_history(self, history: History) -> None:
        if history:
            self.files.write(_TABLE, history_table(history))
            self.files.write(_FIGURE, history_figure(history))

    def _set_earlier_run_aside(self) -> None:
        """Its weights must not be taken for this run's, nor be lost if this run has none."""
        if (self.path / WEIGHTS).exists():
            keep_copies(self.path, _FILES)
        for name in _FILES:
            (self.path / name).unlink(missing_ok=True)
