"""The output folder. Finished runs live in results.json, and unfinished pieces in work/."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from gccs_plugin.common.storage import write_atomically

from ..report import FILES
from ..results import Column, Protocol, Results, from_json, read_results, to_json, write_results

T = TypeVar("T")


def digest(value: object) -> str:
    return hashlib.sha256(to_json(value, sort_keys=True).encode()).hexdigest()[:12]


class Folder:
    def __init__(self, path: Path, protocol: Protocol) -> None:
        self.path, self.results_file = path, path / "results.json"
        self.protocol = protocol
        # Named after the protocol, so that no piece can ever serve other settings or data.
        self.work = path / "work" / digest(protocol)

    @contextmanager
    def claimed(self, command: str, columns: list[Column], overwrite: bool) -> Iterator[None]:
        """Hold the folder against other runs, after checking that it is this run's."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / ".lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise ValueError(f"Another run is using {self.path}. Wait, or change --out.") from None
        try:
            if overwrite:
                self._clear()
            results = self._checked_results()
            commands = list(dict.fromkeys([*results.commands, command]))
            self.write(replace(results, commands=commands, columns=columns))
            self.work.mkdir(parents=True, exist_ok=True)
            yield
        finally:
            lock.release()

    def read(self) -> Results:
        return read_results(self.results_file)

    def write(self, results: Results) -> None:
        write_results(self.results_file, results)

    def file(self, key: object, suffix: str) -> Path:
        return self.work / f"{digest(key)}{suffix}"

    def once(self, key: object, kind: type[T], compute: Callable[[], T]) -> T:
        """The stored value for `key`, or else a new one, which is stored."""
        path = self.file(key, ".json")
        if not path.exists():
            write_atomically(path, to_json(compute()).encode())
        return from_json(kind, json.loads(path.read_bytes()))

    def _checked_results(self) -> Results:
        advice = "Change --out, or pass --overwrite to replace it."
        if not self.results_file.exists():
            if taken := [name for name in FILES if (self.path / name).exists()]:
                raise ValueError(f"{self.path} already has a {taken[0]}. {advice}")
            return Results(self.protocol, commands=[], columns=[], tuning={}, runs=[])
        try:
            results = self.read()
        except ValueError as error:
            raise ValueError(f"{error} {advice}") from error
        old, new = _flat(asdict(results.protocol)), _flat(asdict(self.protocol))
        changes = [
            f"{key} was {old.get(key)} and is now {new.get(key)}"
            for key in {**old, **new}
            if old.get(key) != new.get(key)
        ]
        if changes:
            raise ValueError(f"{self.path} holds another run: {'; '.join(changes[:4])}. {advice}")
        return results

    def _clear(self) -> None:
        """Remove what a table wrote here, and nothing else."""
        works = [self.work]
        with suppress(FileNotFoundError, ValueError):
            works.append(self.work.with_name(digest(self.read().protocol)))
        for work in works:
            if work.is_dir():
                shutil.rmtree(work)
        for name in (*FILES, self.results_file.name):
            (self.path / name).unlink(missing_ok=True)


def _flat(nested: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in nested.items():
        inner = _flat(value) if isinstance(value, dict) else {"": value}
        flat |= {f"{key}.{name}".rstrip("."): item for name, item in inner.items()}
    return flat
