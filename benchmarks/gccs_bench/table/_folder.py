"""The output folder. Finished runs live in results.json, and unfinished pieces in work/."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypeVar

from gccs_plugin.storage.files import write_atomically

from ..report import FILES
from ..results import Protocol, Results, from_json, read_results, to_json, write_results
from ..workers import Workers
from ._lock import held

T = TypeVar("T")


def digest(value: object) -> str:
    return hashlib.sha256(to_json(value, sort_keys=True).encode()).hexdigest()[:12]


class Folder:
    """A host may go on believing that a file is absent, so new pieces also go to the workers."""

    def __init__(self, path: Path, protocol: Protocol, workers: Workers) -> None:
        self.path, self.results_file = path, path / "results.json"
        self.protocol, self.workers = protocol, workers
        self.checkpoints = path / "checkpoints"
        # Named after the protocol, so that no piece can ever serve other settings or data.
        self.work = path / "work" / digest(protocol.identity())

    @contextmanager
    def claimed(self, fresh: Results, overwrite: bool) -> Iterator[None]:
        """Hold the folder against other runs, after checking that it is this run's.

        `fresh` is what this run knows before it measures anything.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        with held(self.path):
            if overwrite:
                self._clear()
            self.write(self._joined(fresh))
            self.work.mkdir(parents=True, exist_ok=True)
            yield

    def read(self) -> Results:
        return read_results(self.results_file)

    def read_together(self) -> Results:
        """As the main process sees them: another host may have an older file in its cache."""
        content = self.workers.from_main(lambda: to_json(self.read()).encode())
        return from_json(Results, json.loads(content))

    def write(self, results: Results) -> None:
        write_results(self.results_file, results)

    def file(self, key: object, suffix: str) -> Path:
        return self.work / f"{digest(key)}{suffix}"

    def once(self, key: object, kind: type[T], compute: Callable[[], T]) -> T:
        """The stored value for `key`, or else a new one, which is stored."""
        path = self.file(key, ".json")
        content = self.workers.fetch(path.name)
        if content is None and not path.exists():
            write_atomically(path, content := to_json(compute()).encode())
            self.workers.publish(path.name, content)
        return from_json(kind, json.loads(content or path.read_bytes()))

    def has(self, key: object) -> bool:
        path = self.file(key, ".json")
        return self.workers.fetch(path.name) is not None or path.exists()

    def forget(self, key: object) -> None:
        path = self.file(key, ".json")
        self.workers.withdraw(path.name)
        path.unlink(missing_ok=True)

    def _joined(self, fresh: Results) -> Results:
        advice = "Change --out, or pass --overwrite to replace it."
        if not self.results_file.exists():
            if taken := [name for name in FILES if (self.path / name).exists()]:
                raise ValueError(f"{self.path} already has a {taken[0]}. {advice}")
            return fresh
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
        changes += [
            f"the options of {row} were {results.row_options[row]} and are now {options}"
            for row, options in fresh.row_options.items()
            if results.row_options.get(row, options) != options
        ]
        if changes:
            raise ValueError(f"{self.path} holds another run: {'; '.join(changes[:4])}. {advice}")
        return replace(
            fresh,
            commands=list(dict.fromkeys([*results.commands, *fresh.commands])),
            tuning=results.tuning,
            runs=results.runs,
            row_options=results.row_options | fresh.row_options,
        )

    def _clear(self) -> None:
        """Remove what a table wrote here, and nothing else."""
        works = [self.work]
        with suppress(FileNotFoundError, ValueError):
            for run in self.read().runs:
                if run.checkpoint:  # By its name alone, since the file could say anything.
                    (self.checkpoints / Path(run.checkpoint).name).unlink(missing_ok=True)
            works.append(self.work.with_name(digest(self.read().protocol.identity())))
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
