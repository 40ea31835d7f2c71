"""What may be a class's name, in a table, a folder or an array, and how the classes are shown."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence

from ._dataset import Split
from ._splits import is_number

# A folder is named on purpose, so it may be a class such as "none", "unknown" or "-".
NO_LABEL_FOLDERS = {"nan", "unlabeled", "unlabelled", "nolabel", "notlabeled", "notlabelled"}
_NO_LABEL = {
    *NO_LABEL_FOLDERS,
    *("", "na", "n.a", "<na>", "#na", "null", "(null)", "\\n", "nil", "none", "undefined"),
    *("unknown", "unk", "missing", "notavailable", "unassigned", "(blank)", "tbd", "todo", "inf"),
    *("#value!", "#ref!", "#name?", "#div0!", "#num!", "#null!"),  # Excel's errors.
}
_MOST_SHOWN = 20
_SHOWN_AT_EACH_END = 5


def plain_label(text: str) -> str:
    """A spreadsheet may write the class 3 as 3.0, and macOS spells accents in its own way."""
    whole = re.fullmatch(r"(-?\d+)[.,]0+", text)
    return whole[1] if whole else unicodedata.normalize("NFC", text)


def spelling(name: str) -> str:
    """Without what varies when people type one name: case, spaces and what stands in for them."""
    if is_number(name):
        return str(int(name))
    letters = unicodedata.normalize("NFKC", name).casefold()
    visible = "".join(one for one in letters if unicodedata.category(one) != "Cf")
    return re.sub(r"(?<=[^\W\d])[_/-]+(?=\w)", "", "".join(visible.split()))


def missing_label(labels: Collection[str]) -> str | None:
    """The first that commonly means "no label". A negative number does, except in -1 and 1."""
    are_signs = set(labels) == {"-1", "1"}
    for label in labels:
        is_negative = is_number(label) and int(label) < 0 and not are_signs
        if is_negative or spelling(label).strip("?-–—_.") in _NO_LABEL:
            return label
    return None


def several_labels(labels: Collection[str]) -> str | None:
    """The first that is a list, or that joins other labels, as in "cat;dog"."""
    for label in labels:
        parts = re.split(r"[\s,;|]+", label)
        if label.startswith(("[", "{")) or (len(parts) > 1 and all(one in labels for one in parts)):
            return label
    return None


def check_spellings(names: Iterable[str], source: object) -> None:
    first: dict[str, str] = {}
    for name in names:
        if (other := first.setdefault(spelling(name), name)) != name:
            raise ValueError(
                f"{source} has the classes {other!r} and {name!r}, which differ only in case, "
                "spacing or leading zeros. Spell them alike if they are one class, and otherwise "
                "rename one."
            )


def in_order(names: Collection[str], stated: Iterable[Sequence[str]] = ()) -> tuple[str, ...]:
    """Numbers go by their value. Other names go as a file states, or as text, as in torchvision."""
    if all(map(is_number, names)):
        return tuple(sorted(names, key=int))
    return tuple(next((order for order in stated if set(order) == set(names)), sorted(names)))


def class_counts(splits: Mapping[str | None, Split], names: Sequence[str]) -> list[str]:
    """A note for each split. Of many classes, the rarest are shown too, since typos are rare."""
    notes = []
    for kind, split in splits.items():
        counts = split.labels.bincount(minlength=len(names)).tolist()
        classes = list(zip(names, counts, strict=True))
        if len(classes) > _MOST_SHOWN:
            classes.sort(key=lambda one: -one[1])
        shown = [f"{name} ({count:,})" for name, count in classes]
        if len(shown) > _MOST_SHOWN:
            between = len(shown) - 2 * _SHOWN_AT_EACH_END
            shown[_SHOWN_AT_EACH_END:-_SHOWN_AT_EACH_END] = [f"… {between:,} more …"]
        where = f" in the {kind} split" if kind else ""
        notes.append(f"Images of each class{where}: {', '.join(shown)}.")
    return notes
