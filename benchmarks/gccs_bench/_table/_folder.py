"""The output folder. Finished runs live in results.json, and unfinished pieces in work/."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from gccs_plugin._storage import write_atomically

from .._report import FILES
from .._results import Json, read_results, write_results


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


class Folder:
    def __init__(self, path: Path, protocol: Json) -> None:
        self.path, self.results_file = path, path / "results.json"
        self.protocol = json.loads(json.dumps(protocol))
        # Named after the protocol, so that no piece can ever serve other settings or data.
        self.work = path / "work" / digest(protocol)

    @contextmanager
    def claimed(self, command: str, overwrite: bool) -> Iterator[None]:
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
            if command not in results["commands"]:
                results["commands"].append(command)
            write_results(self.results_file, results)
            self.work.mkdir(parents=True, exist_ok=True)
            yield
        finally:
            lock.release()

    def read(self) -> Json:
        return read_results(self.results_file)

    def file(self, key: object, suffix: str) -> Path:
        return self.work / f"{digest(key)}{suffix}"

    def once(self, key: object, compute: Callable[[], Json]) -> Json:
        """The stored value for `key`, or else a new one, which is stored."""
        path = self.file(key, ".json")
        if not path.exists():
            write_atomically(path, json.dumps(compute()).encode())
        return json.loads(path.read_bytes())

    def _checked_results(self) -> Json:
        advice = "Change --out, or pass --overwrite to replace it."
        if not self.results_file.exists():
            if taken := [name for name in FILES if (self.path / name).exists()]:
                raise ValueError(f"{self.path} already has a {taken[0]}. {advice}")
            return {"protocol": self.protocol, "commands": [], "tuning": {}, "runs": []}
        try:
            results = self.read()
        except ValueError as error:
            raise ValueError(f"{error} {advice}") from error
        old, new = _flat(results["protocol"]), _flat(self.protocol)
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
            works.append(self.work.with_name(digest(self.read()["protocol"])))
        for work in works:
            if work.is_dir():
                shutil.rmtree(work)
        for name in (*FILES, self.results_file.name):
            (self.path / name).unlink(missing_ok=True)


def _flat(nested: Json) -> Json:
    flat: Json = {}
    for key, value in nested.items():
        inner = _flat(value) if isinstance(value, dict) else {"": value}
        flat |= {f"{key}.{name}".rstrip("."): item for name, item in inner.items()}
    return flat
