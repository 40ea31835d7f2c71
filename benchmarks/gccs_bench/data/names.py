"""Checking, comparing and ordering the names of classes."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from gccs_plugin._support.checks import suggest

from .dataset import DataSplits, Split

# A folder is named on purpose, so it may be a class such as "none", "unknown" or "-".
NO_LABEL_FOLDERS = {"nan", "unlabeled", "unlabelled", "nolabel", "notlabeled", "notlabelled"}
_NO_LABEL = {
    *NO_LABEL_FOLDERS,
    *("", "na", "n.a", "<na>", "#na", "null", "(null)", "\\n", "nil", "none", "undefined"),
    *("unknown", "unk", "missing", "notavailable", "unassigned", "(blank)", "tbd", "todo", "inf"),
    *("#value!", "#ref!", "#name?", "#div0!", "#num!", "#null!"),  # Excel's errors.
}
_SIGNS = ({"-1", "1"}, {"-1", "+1"}, {"-", "+"})
IF_A_CLASS = "If it is a class, list the classes with --classes."
_MOST_SHOWN = 20
_SHOWN_AT_EACH_END = 5


def is_number(name: str) -> bool:
    return re.fullmatch(r"-?[0-9]{1,18}", name) is not None


def comparable_labels(class_names: Iterable[str], other_names: Iterable[str]) -> bool:
    """Return whether two data sets label their images in the same way.

    A subset of numbers is no evidence of that, since any scheme of labels starts with 0 and 1.
    """
    fewer, more = sorted((set(class_names), set(other_names)), key=len)
    return fewer == more or (fewer <= more and not all(map(is_number, fewer)))


def composed(name: str) -> str:
    """Join each accent to its letter. macOS stores them apart in the names of files."""
    return unicodedata.normalize("NFC", name)


def plain_label(text: str) -> str:
    """Undo what saving does to a label: a spreadsheet writes 3.0, and macOS splits accents."""
    whole = re.fullmatch(r"(-?\d+)[.,]0+", text)
    return whole[1] if whole else composed(text)


def spelling(name: str) -> str:
    """Remove what varies when people type one name: case, spaces and their substitutes."""
    if is_number(name):
        return str(int(name))
    letters = unicodedata.normalize("NFKC", name).casefold()
    visible = "".join(letter for letter in letters if unicodedata.category(letter) != "Cf")
    return re.sub(r"(?<=[^\W\d])[_/-]+(?=\w)", "", "".join(visible.split()))


def missing_label(labels: Collection[str], stated: Collection[str]) -> str | None:
    """Find a label that commonly means "no label", and is not among the `stated` classes."""
    if set(labels) in _SIGNS:
        return None
    for label in labels:
        is_negative = is_number(label) and int(label) < 0
        if (is_negative or spelling(label).strip("?-–—_.") in _NO_LABEL) and label not in stated:
            return label
    return None


def several_labels(labels: Collection[str], stated: Collection[str]) -> str | None:
    """Find a label that is a list or joins others, as "cat;dog" does, and is not `stated`."""
    for label in labels:
        parts = re.split(r"[\s,;|]+", label)
        joins_others = len(parts) > 1 and all(part in labels for part in parts)
        if (label.startswith(("[", "{")) or joins_others) and label not in stated:
            return label
    return None


def check_spellings(names: Iterable[str], source: object, stated: Collection[str]) -> None:
    """Refuse two class names that differ only in case or spacing, unless both are `stated`."""
    first: dict[str, str] = {}
    for name in names:
        other = first.setdefault(spelling(name), name)
        if other != name and not (name in stated and other in stated):
            raise ValueError(
                f"{source} has the classes {other!r} and {name!r}, which differ only in case, "
                "spacing or leading zeros. Spell them alike if they are one class, and otherwise "
                "list the classes with --classes."
            )


def with_class_order(data: DataSplits, stated: Sequence[str]) -> DataSplits:
    """Number the classes in the order of `--classes`, which must name each of them once."""
    stated = tuple(map(composed, stated))
    if unlisted := [name for name in data.class_names if name not in stated]:
        raise ValueError(
            f"{data.name} has a class {unlisted[0]!r} that --classes lacks. "
            f"{suggest(unlisted[0], stated)}"
        )
    if len(stated) != len(data.class_names):
        raise ValueError(
            f"--classes has {len(stated)} names; {data.name} has {len(data.class_names)} classes."
        )
    return replace(
        data,
        train=data.train.renumbered(data.class_names, stated),
        test=data.test.renumbered(data.class_names, stated),
        validation=data.validation and data.validation.renumbered(data.class_names, stated),
        class_names=stated,
    )


def in_order(names: Collection[str], stated: Iterable[Sequence[str]]) -> tuple[str, ...]:
    """Sort numbers by value, and other names as a file states or else as torchvision does."""
    if all(map(is_number, names)):
        return tuple(sorted(names, key=int))
    return tuple(next((order for order in stated if set(order) == set(names)), sorted(names)))


def class_counts(splits: Mapping[str | None, Split], names: Sequence[str]) -> Iterator[str]:
    """Describe each split's classes. Of many, the rarest are shown too, to reveal typos."""
    for kind, split in splits.items():
        counts = split.labels.bincount(minlength=len(names))
        shown = [f"{name} ({count:,})" for name, count in zip(names, counts.tolist(), strict=True)]
        if len(shown) > _MOST_SHOWN:
            shown = [shown[label] for label in counts.argsort(descending=True, stable=True)]
            between = len(shown) - 2 * _SHOWN_AT_EACH_END
            shown[_SHOWN_AT_EACH_END:-_SHOWN_AT_EACH_END] = [f"… {between:,} more …"]
        where = f" in the {kind} split" if kind else ""
        yield f"Images of each class{where}: {', '.join(shown)}."
