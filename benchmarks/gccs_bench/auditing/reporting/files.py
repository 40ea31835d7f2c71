"""The names of an audit's files, and replacing the audit that a folder already holds."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ...storage import Content, OutputFolder
from .records import AUDIT_RECORD, COMPARISON_RECORD

EXAMPLES, PAGE, TABLE = "examples.safetensors", "audit.html", "images.csv"
RECORDS = AUDIT_RECORD, COMPARISON_RECORD


def audit_names(folder: str = "") -> list[str]:
    """Return the paths of one model's audit under `folder`."""
    names = AUDIT_RECORD.file, EXAMPLES, PAGE, TABLE
    return [PurePosixPath(folder, name).as_posix() for name in names]


def earlier_audit(output: OutputFolder) -> list[str]:
    """Return the files of the audit that is in the folder now, whether of one model or several."""
    folders, names = [""], []
    if COMPARISON_RECORD.is_in(output.path):
        names.append(COMPARISON_RECORD.file)
        with suppress(ValueError):
            folders += COMPARISON_RECORD.read(output.path / COMPARISON_RECORD.file).folders
    for record in (output.path / AUDIT_RECORD.file, *output.path.glob(f"*/{AUDIT_RECORD.file}")):
        folder = "" if record.parent == output.path else record.parent.name
        # A numbered folder with a receipt is left over from a comparison before the last.
        is_left_over = folder[:1].isdecimal() and output.is_own(f"{folder}/{record.name}")
        if (folder in folders or is_left_over) and AUDIT_RECORD.is_in(record.parent):
            names += [name for name in audit_names(folder) if (output.path / name).is_file()]
    return names


def replace_audit(output: OutputFolder, files: Mapping[str, Content]) -> Path | None:
    """Write the files in place of the folder's audit, and return where that is kept, if it is.

    With `overwrite` the earlier audit is deleted, unless the folder has no receipt for one of its
    files that no new file replaces.
    """
    old = earlier_audit(output)
    is_all_ours = all(output.is_own(name) for name in old if name not in files)
    return output.replace(files, old, keeps_earlier=not (output.overwrite and is_all_ours))
