"""A command's output folder: whose each file is, and replacing a result whole."""

import hashlib
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import platformdirs
from filelock import SoftFileLease

from gccs_plugin.storage.files import replacing

from ..workers import Workers
from ._lease import LEASE, InUseError, leased
from ._records import RecordFormat, digest
from ._work import Work

Content = bytes | Callable[[Path], object]  # A function writes a file that is too large to hold.

_RECEIPTS, _EARLIER = ".written", "earlier"
_NEW, _REMOVED = "new", "removed"


@dataclass
class OutputFolder:
    """A file is a command's own if it has a receipt: an empty file named by its name and content.

    Earlier releases wrote fewer receipts, and a copy of a folder may lack them. So the files that
    go with one of our records which has none are inherited: they are replaced, but never lost.
    Any other file is the user's. Names are relative to the folder.
    """

    path: Path
    work: Work
    records: Collection[RecordFormat[Any]]
    overwrite: bool
    staged: Path
    lease: SoftFileLease | None  # Of several processes, the main one alone holds it and writes.
    keeps_work: bool = False
    has_receipts: bool = True  # Not in a folder that is the user's, as that of a single model is.

    def is_own(self, name: str) -> bool:
        path = self.path / name
        return path.is_file() and (self.path / _receipt(name, path)).exists()

    def is_foreign(self, name: str) -> bool:
        return (self.path / name).exists() and not (self.is_own(name) or self._is_inherited(name))

    def claim(self, names: Iterable[str]) -> None:
        """Refuse a folder in which writing these files would cost the user one."""
        for name in names:
            if (self.path / name).is_dir() or (not self.overwrite and self.is_foreign(name)):
                raise ValueError(
                    f"{self.path / name} was not written by this command, or was edited since. "
                    "Move it, use another folder, or pass --overwrite to replace it."
                )

    def refuse_existing(self, name: str) -> None:
        """For a trained model, which only `overwrite` replaces, whoever wrote it."""
        if (self.path / name).exists() and not self.overwrite:
            raise ValueError(
                f"{self.path / name} exists. Change --out, or pass --overwrite to replace it."
            )

    def replace(
        self,
        files: Mapping[str, Content],
        old: Iterable[str] = (),
        keeps_earlier: bool = False,
        staying: Iterable[str] = (),
    ) -> Path | None:
        """Write `files` and remove the rest of the `old` ones: all of that, or none of it.

        The `staying` files are part of the new result as they are, so inherited ones get a receipt.
        Return the folder under `earlier` that has what was replaced, if any of that was kept.
        """
        present = [name for name in dict.fromkeys([*files, *old]) if (self.path / name).exists()]
        self.claim(present)
        staging = self.staged.with_name(f"{self.staged.name}.partial")
        try:
            for name, content in files.items():
                _write(staging / _NEW / name, content)
                if self.has_receipts:
                    _mark(staging / _NEW / _receipt(name, staging / _NEW / name))
            for name in staying:
                if (self.path / name).is_file() and self._is_inherited(name):
                    _mark(staging / _NEW / _receipt(name, self.path / name))
            places = (Path(_EARLIER, str(number)) for number in count(1))
            earlier = next(place for place in places if not (self.path / place).exists())
            for name in present:
                receipt = _receipt(name, self.path / name)
                is_lost = not (self.is_own(name) or (staging / _NEW / receipt).exists())
                if keeps_earlier or (is_lost and not self.overwrite):
                    _write(staging / _NEW / earlier / name, partial(shutil.copy, self.path / name))
                _mark(staging / _REMOVED / name)
                _mark(staging / _REMOVED / receipt)
            if self.lease is None or self.lease.compromise:
                raise InUseError(f"Another run has taken {self.path} over, so nothing was written.")
            staging.replace(self.staged)  # From here on, a killed command's successor finishes it.
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        self.finish_replacing()
        return self.path / earlier if (self.path / earlier).exists() else None

    def finish_replacing(self) -> None:
        """A record goes first and comes back last, so no reader finds it among other files."""
        shutil.rmtree(self.staged.with_name(f"{self.staged.name}.partial"), ignore_errors=True)
        if not self.staged.exists():
            return
        records = {record.file for record in self.records}
        removed, new = (_files_in(self.staged / part) for part in (_REMOVED, _NEW))
        for name in sorted(removed, key=lambda name: name.name not in records):
            (self.path / name).unlink(missing_ok=True)
            (self.staged / _REMOVED / name).unlink()
        for name in sorted(new, key=lambda name: name.name in records):
            with suppress(FileExistsError):
                (self.path / name).parent.mkdir(parents=True)
            shutil.move(self.staged / _NEW / name, self.path / name)
        for name in removed:
            _remove_empty(self.path / folder for folder in name.parents[:-1])
        shutil.rmtree(self.staged, ignore_errors=True)

    def _is_inherited(self, name: str) -> bool:
        for folder in Path(name).parents:
            for record in self.records:
                if record.is_in(self.path / folder) and Path(name).name not in record.receipted:
                    record_name = (folder / record.file).as_posix()
                    had_receipts = (self.path / name).with_name(_RECEIPTS).exists()
                    return name == record_name or not (had_receipts or self.is_own(record_name))
        return False


@contextmanager
def output_folder(
    path: Path,
    job: str,
    records: Collection[RecordFormat[Any]] = (),
    overwrite: bool = False,
    workers: Workers | None = None,
    is_one_file: bool = False,
) -> Iterator[OutputFolder]:
    """The folder, for this command alone. Its work is removed if the block finishes.

    With `is_one_file`, `path` is a file, whose folder other commands may use meanwhile.
    """
    workers, path = workers or Workers(), path.expanduser()
    folder, prefix = (path.parent, f".{path.name}") if is_one_file else (path, "")
    work = Work(folder / f"{prefix}.work" if is_one_file else folder / "work" / job, workers)
    output = OutputFolder(folder, work, records, overwrite, folder / f"{prefix}.staged", None)
    output.has_receipts = not is_one_file
    with ExitStack() as stack:
        if workers.is_main:
            if folder.is_file():
                raise ValueError(f"--out needs a folder; {folder} is a file.")
            created = takewhile(lambda one: not one.exists(), (folder, *folder.parents))
            stack.callback(_remove_empty, list(created))
            folder.mkdir(parents=True, exist_ok=True)
            output.lease = stack.enter_context(leased(folder / f"{prefix}{LEASE}", path))
            output.finish_replacing()
        workers.barrier()
        with _saying_where(work):
            yield output
        workers.barrier()
        if workers.is_main and not output.keeps_work:
            work.clear()
            _remove_empty([] if is_one_file else [work.folder.parent])


@contextmanager
def cached_work(command: object) -> Iterator[Work | None]:
    """For a command with no output folder. None if the cache cannot be used.

    Such work holds a user's images, so a command that finishes also removes that of any other
    which is no longer running.
    """
    cache = platformdirs.user_cache_path("gccs-plugin") / "audits"
    work, is_usable = Work(cache / digest(command)), False
    with ExitStack() as stack:
        with suppress(OSError, InUseError):
            stack.enter_context(leased(work.folder.with_suffix(LEASE), cache))
            stack.enter_context(_saying_where(work))
            is_usable = True
        yield work if is_usable else None
    for path in cache.glob("*"):
        with suppress(OSError, InUseError), leased(path.with_suffix(LEASE), cache):
            Work(path).clear()
            if path.suffix != LEASE:
                path.unlink(missing_ok=True)


@contextmanager
def _saying_where(work: Work) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if work.has_pieces:
            error.add_note(
                f"The work so far is in {work.folder}. The same command goes on from it."
            )
        raise


def _receipt(name: str, path: Path) -> Path:
    with path.open("rb") as file:
        content = hashlib.file_digest(file, lambda: hashlib.sha256(name.encode()))
    return Path(_RECEIPTS, content.hexdigest()[:16])


def _write(path: Path, content: Content) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial_file:
        if isinstance(content, bytes):
            partial_file.write_bytes(content)
        else:
            content(partial_file)


def _mark(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def _files_in(folder: Path) -> list[Path]:
    return [path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file()]


def _remove_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
