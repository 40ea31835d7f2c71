"""Finding the image that a table's cell names."""

import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from ._files import has_image_suffix, subfolders

_SEARCH_DEPTH = 2
_MOST_PLACES = 25_000


class Locator:
    """Finds images whose names may lack a suffix, or have lost their leading zeros."""

    def __init__(self, top: Path) -> None:
        self.places, level = [top], [top]
        for _ in range(_SEARCH_DEPTH):
            level = [inner for folder in level for inner in _folders_in(folder)][:_MOST_PLACES]
            self.places += level
        self._indices: dict[Path, dict[str, list[Path]]] = {}

    def places_with(self, name: str) -> list[Path]:
        """Return the folders that hold a name. An index keeps this from taking quadratic time."""
        path = Path(name.replace("\\", "/"))
        if not path.name:
            return []
        if len(path.parts) == 1:
            places = self._places_by_file.get(_loose(path.name), [])
        else:
            places = [self.places[0], *self._places_by_folder.get(_loose(path.parts[0]), [])]
        return [place for place in dict.fromkeys(places) if self._matches(place, name)]

    def files_named(self, name: str) -> set[Path]:
        return {file for place in self.places_with(name) for file in self._matches(place, name)}

    def find(self, place: Path, name: str) -> Path | None:
        found = self._matches(place, name)
        if len(found) > 1:
            raise ValueError(f"{name!r} could be {found[0]} or {found[1]}. Give the whole name.")
        return found[0] if found else None

    def _matches(self, place: Path, name: str) -> list[Path]:
        path = place / name.replace("\\", "/")
        index = self._index(path.parent) if name else {}
        return index.get(_composed(path.name)) or index.get(_loose(path.name), [])

    @cached_property
    def _places_by_file(self) -> dict[str, list[Path]]:
        places = defaultdict(list)
        for place in self.places:
            for key in self._index(place):
                places[key].append(place)
        return places

    @cached_property
    def _places_by_folder(self) -> dict[str, list[Path]]:
        places = defaultdict(list)
        for place in self.places:
            for folder in _folders_in(place):
                places[_loose(folder.name)].append(place)
        return places

    def _index(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._indices:
            index = defaultdict(list)
            for file in _images_in(folder):
                for key in {_composed(file.name), _loose(file.name), _loose(file.stem)}:
                    index[key].append(file)
            self._indices[folder] = dict(index)
        return self._indices[folder]


def _folders_in(folder: Path) -> list[Path]:
    try:
        return subfolders(folder)
    except (OSError, ValueError):  # It may have nothing to do with the table.
        return []


def _images_in(folder: Path) -> list[Path]:
    try:
        return sorted(filter(has_image_suffix, folder.iterdir()))
    except (OSError, ValueError):  # Any cell may be tried as a path.
        return []


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _loose(name: str) -> str:
    """Return a key without case or leading zeros. Its slash keeps it apart from real names."""
    return "/" + (name.lstrip("0") if name.isdecimal() else _composed(name).casefold())
