"""A command's output folder: its lock, the ownership of its files, and atomic replacement."""

import hashlib
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import platformdirs
from filelock import SoftFileLease, Timeout

from gccs_plugin._support.files import replacing

from ..workers import Workers
from .records import RecordFormat, digest
from .work import Work

LEASE = ".gccs.lease"
# A lease that is not renewed for this many seconds belongs to a run that died.
_PATIENCE = 15.0
_RENEWAL = 0.25


class InUseError(ValueError):
    """Raised when another command holds the lease on an output folder."""


@contextmanager
def leased(path: Path, guarded: Path) -> Iterator[SoftFileLease]:
    """Hold the lease at `path`, or raise InUseError if a live command renews it.

    The lease of a command that has died is taken over.
    """
    lease = SoftFileLease(path, lease_duration=_PATIENCE, heartbeat_interval=_RENEWAL)
    first_seen = _last_renewal(path)
    try:
        lease.acquire(
            2 * _PATIENCE, cancel_check=lambda: _last_renewal(path) not in (None, first_seen)
        )
    except Timeout:
        raise InUseError(f"Another run is using {guarded}. Wait, or change --out.") from None
    try:
        yield lease
    finally:
        lease.release()


def _last_renewal(path: Path) -> int | None:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime_ns
    return None


Content = bytes | Callable[[Path], object]  # A function writes a file that is too large to hold.

_RECEIPTS, _EARLIER = ".written", "earlier"
# These are deleted by name, so their names are ones that no user would choose.
_STAGED, _UNFINISHED = ".gccs-staged", ".gccs-unfinished"
_NEW, _REMOVED = "new", "removed"


@dataclass
class OutputFolder:
    """Writes a command's result, and knows which files in the folder are the user's.

    A file is a command's own if it has a receipt, which is an empty file named by a digest of that
    file's name and content. A copy of a folder may lack the receipts. The files that go with a
    record without a receipt are called inherited: they are replaced, but kept under `earlier`. Any
    other file is the user's. All names are relative to the folder.
    """

    path: Path
    work: Work
    records: Collection[RecordFormat[Any]]
    overwrite: bool
    command: str  # It identifies the options, so that a killed command knows its own files.
    # A single model lies in a folder of the user's. Our hidden files there get this prefix.
    prefix: str = ""
    lease: SoftFileLease | None = None  # Only the main process holds the lease and writes.
    keeps_work: bool = False
    protected: set[str] = field(default_factory=set)  # The names given to `refuse_existing`.

    @property
    def staged(self) -> Path:
        """Return the folder in which a complete result waits to be moved into place."""
        return self.path / f"{self.prefix}{_STAGED}"

    @property
    def unfinished(self) -> Path:
        """Return the file that lists the models written by a command that has not yet ended."""
        return self.path / f"{self.prefix}{_UNFINISHED}"

    def is_own(self, name: str) -> bool:
        path = self.path / name
        return path.is_file() and (self.path / _receipt(name, path)).exists()

    def is_foreign(self, name: str) -> bool:
        """Return whether a file of this name exists and is the user's."""
        return (self.path / name).exists() and not (self.is_own(name) or self._is_inherited(name))

    def claim(self, names: Iterable[str]) -> None:
        """Raise ValueError if writing these files would overwrite one of the user's."""
        for name in names:
            if (self.path / name).is_dir() or (not self.overwrite and self.is_foreign(name)):
                raise ValueError(
                    f"{self.path / name} was not written by this command, or was edited since. "
                    "Move it, use another folder, or pass --overwrite to replace it."
                )

    def refuse_existing(self, name: str) -> None:
        """Refuse to replace a trained model without `overwrite`.

        The exception is a model that this same command delivered just before it was killed.
        """
        path = self.path / name
        self.protected.add(name)
        if not path.exists() or self.overwrite:
            return
        if not path.is_file() or self._delivery(name, path) not in self._deliveries():
            raise ValueError(f"{path} exists. Change --out, or pass --overwrite to replace it.")

    def _delivery(self, name: str, path: Path) -> str:
        return digest([self.command, _receipt(name, path).name])

    def _deliveries(self) -> list[str]:
        return self.unfinished.read_text().split() if self.unfinished.exists() else []

    def replace(
        self,
        files: Mapping[str, Content],
        old: Iterable[str] = (),
        *,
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
                if not self.prefix:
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
                _write(staging / _REMOVED / name, receipt.name.encode())
                _mark(staging / _REMOVED / receipt)
            if self.lease is None or self.lease.compromise:
                raise InUseError(f"Another run has taken {self.path} over, so nothing was written.")
            if models := self.protected & files.keys():
                delivered = [self._delivery(name, staging / _NEW / name) for name in models]
                _write(self.unfinished, "\n".join([*self._deliveries(), *delivered]).encode())
            staging.replace(self.staged)  # From here on, a killed command's successor finishes it.
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        self.finish_replacing()
        return self.path / earlier if (self.path / earlier).exists() else None

    def refuse_changes_since_staging(self) -> None:
        """Refuse to finish a killed command's replacement if a file has changed since then."""
        removed, new = (_files_in(self.staged / part) for part in (_REMOVED, _NEW))
        for name in [*removed, *new]:
            path, mark = self.path / name, self.staged / _REMOVED / name
            if name.parts[0] == _RECEIPTS or not path.is_file():
                continue
            if not mark.exists() or mark.read_text() != _receipt(name.as_posix(), path).name:
                raise ValueError(
                    f"{path} has changed since an interrupted command began to replace it. Move "
                    "it elsewhere, and run the command again."
                )

    def finish_replacing(self) -> None:
        """Move a staged result into place.

        The JSON record is removed first and written last, so that no reader finds it beside the
        files of another result.
        """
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
    *,
    overwrite: bool = False,
    workers: Workers | None = None,
    is_one_file: bool = False,
    command: object = None,
) -> Iterator[OutputFolder]:
    """Lease the folder for one command, and remove that command's work if the block finishes.

    With `is_one_file`, `path` is a file, whose folder other commands may use meanwhile. `command`
    is the command's options, by which it knows a model that it delivered before it was killed.
    """
    workers, path = workers or Workers(), path.expanduser()
    folder, prefix = (path.parent, f".{path.name}") if is_one_file else (path, "")
    work = Work(folder / f"{prefix}.work" if is_one_file else folder / "work" / job, workers)
    output = OutputFolder(folder, work, records, overwrite, repr(command), prefix)
    if not workers.is_main:
        workers.barrier()
        yield output
        workers.barrier()
        return

    if folder.is_file():
        raise ValueError(f"--out needs a folder; {folder} is a file.")
    # The folders that are missing now, or that hold a killed run's work, are ours to remove.
    ours = list(takewhile(lambda place: not place.exists(), (work.folder, *work.folder.parents)))
    if work.has_pieces or output.unfinished.exists():
        ours = [work.folder] if is_one_file else [work.folder, work.folder.parent]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with leased(folder / f"{prefix}{LEASE}", path) as output.lease, _noting_where_work_is(work):
            output.refuse_changes_since_staging()
            output.finish_replacing()
            workers.barrier()
            yield output
            workers.barrier()
            if not output.keeps_work:
                work.clear()
    finally:
        _remove_empty(ours)
    # This is the very last step, so the same command can finish after a kill at any earlier one.
    output.unfinished.unlink(missing_ok=True)


@contextmanager
def cached_work(command: object) -> Iterator[Work | None]:
    """Give a command with no output folder a work store in the cache, or None if that is unusable.

    Such work holds a user's images, so a command that finishes also removes that of any other
    which is no longer running.
    """
    cache = platformdirs.user_cache_path("gccs-plugin") / "audits"
    work, is_usable = Work(cache / digest(command)), False
    with ExitStack() as stack:
        with suppress(OSError, InUseError):
            stack.enter_context(leased(cache / f"{work.folder.name}{LEASE}", cache))
            stack.enter_context(_noting_where_work_is(work))
            is_usable = True
        yield work if is_usable else None
    for name in {path.name.removesuffix(LEASE) for path in cache.glob("*")}:
        with suppress(OSError, InUseError), leased(cache / f"{name}{LEASE}", cache):
            Work(cache / name).clear()
            (cache / name).rmdir()


@contextmanager
def _noting_where_work_is(work: Work) -> Iterator[None]:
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
