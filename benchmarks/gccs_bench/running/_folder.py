"""A table's folder: results.json, the checkpoints, and earlier results that were set aside."""

import re
import shutil
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from ..output_files import OutputFiles, keep_copies
from ..progress import note
from ..report import FILES
from ..results import RESULTS_FILE, Results, Run, read_results, write_results
from ..training import History, history_files, history_paths
from ..workers import Workers

CHECKPOINTS = "checkpoints"


@dataclass(frozen=True)
class Folder:
    path: Path
    workers: Workers
    inputs: Collection[Path] = ()  # The user's checkpoints that this run has yet to read.

    @property
    def results_file(self) -> Path:
        return self.path / RESULTS_FILE

    @property
    def files(self) -> OutputFiles:
        return OutputFiles(self.path)

    def read(self) -> Results:
        return read_results(self.results_file)

    def write(self, results: Results) -> None:
        write_results(self.results_file, results)

    def write_checkpoint(self, name: str, save: Callable[[Path], None]) -> str:
        """`save` writes it to a path. `name` is from the folder."""
        for folder in (self.path / CHECKPOINTS, self.files.receipts):
            with suppress(FileExistsError):
                folder.mkdir()
            self.workers.visible(folder)
        with TemporaryDirectory(dir=self.path / CHECKPOINTS, prefix=".") as scratch:
            save(path := Path(scratch, "checkpoint"))
            self.files.write(name, path.read_bytes())
        return name

    def write_history(self, checkpoint: str, history: History) -> None:
        for path, content in history_files(Path(checkpoint), history).items():
            if not self.files.is_foreign(path.as_posix()):
                self.files.write(path.as_posix(), content)

    def set_aside(self, results: Results, rows: Collection[str]) -> Results:
        """Copy the table to `earlier/`, and leave these rows' runs to be made again."""
        doomed = [run for run in results.runs if run.row in rows]
        self._check_not_inputs(self._checkpoints_of(doomed), "Tuning again")
        checkpoints = self._checkpoints_of(results.runs)
        place = keep_copies(self.path, [RESULTS_FILE, *FILES, *checkpoints])
        note(f"The results so far are kept in {place}.")
        pending = {row: list(results.pending.get(row, [])) for row in (*results.pending, *rows)}
        for run in doomed:
            pending[run.row].append(run.seed)
        runs = [run for run in results.runs if run.row not in rows]
        for name in self._checkpoints_of(doomed):  # A new run may replace them.
            with suppress(FileNotFoundError):
                self.files.acknowledge(name, (self.path / name).read_bytes())
        for name in FILES:
            (self.path / name).unlink(missing_ok=True)
        return replace(results, runs=runs, pending=pending)

    def clear(self) -> None:
        """Remove what a table wrote here, and nothing else."""
        self._check_not_inputs(
            (f"{CHECKPOINTS}/{path.name}" for path in self.inputs), "--overwrite"
        )
        names = [*FILES, RESULTS_FILE]
        with suppress(FileNotFoundError, ValueError):
            names += self._checkpoints_of(self.read().runs)
        for name in names:
            (self.path / name).unlink(missing_ok=True)
        for work in self.path.glob("work/*"):
            if work.is_dir() and re.fullmatch("[0-9a-f]{12}", work.name):
                shutil.rmtree(work)

    def _checkpoints_of(self, runs: Iterable[Run]) -> list[str]:
        # By their names alone, since results.json could say anything.
        paths = [Path(CHECKPOINTS, Path(run.checkpoint).name) for run in runs if run.checkpoint]
        histories = (one.as_posix() for path in paths for one in history_paths(path))
        own = [name for name in histories if not self.files.is_foreign(name)]
        return [*(path.as_posix() for path in paths), *own]

    def _check_not_inputs(self, names: Iterable[str], cause: str) -> None:
        doomed = {(self.path / name).resolve() for name in names}
        for path in self.inputs:
            if path.resolve() in doomed:
                raise ValueError(f"{cause} would delete {path}. Copy it elsewhere first.")
