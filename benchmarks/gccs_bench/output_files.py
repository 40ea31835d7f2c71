"""Writing into a user's folder without losing anything that is there."""

import hashlib
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from gccs_plugin.storage.files import write_atomically


@dataclass(frozen=True)
class OutputFiles:
    """The files that a command wrote in `folder`, known by their content.

    Each has an empty receipt in `.written`, so processes that share the folder never edit one list.
    """

    folder: Path

    @property
    def receipts(self) -> Path:
        return self.folder / ".written"

    def write(self, name: str, content: bytes) -> None:
        self.acknowledge(name, content)  # First, in case the run is killed in between.
        write_atomically(self.folder / name, content)

    def acknowledge(self, name: str, content: bytes) -> None:
        with suppress(FileExistsError):
            self.receipts.mkdir()
        self._receipt(name, content).touch()

    def is_foreign(self, name: str) -> bool:
        """Whether there is such a file, and someone else wrote or edited it."""
        path = self.folder / name
        return path.exists() and not self._receipt(name, path.read_bytes()).exists()

    def refuse_foreign(self, names: Iterable[str]) -> None:
        for name in filter(self.is_foreign, names):
            raise ValueError(
                f"{self.folder / name} was not written by this command, or was edited since. "
                "Move it, use another folder, or pass --overwrite to replace it."
            )

    def _receipt(self, name: str, content: bytes) -> Path:
        digest = hashlib.sha256(name.encode())
        digest.update(content)
        return self.receipts / digest.hexdigest()[:16]


def keep_copies(folder: Path, names: Iterable[str]) -> Path:
    """Copy those files that exist to the next of `earlier/1`, `earlier/2` and so on."""
    places = (folder / "earlier" / str(number) for number in count(1))
    place = next(place for place in places if not place.exists())
    for name in names:
        if (folder / name).is_file():
            (place / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(folder / name, place / name)
    return place
