"""`gccs report`: stored tables drawn again, whole, in part, or side by side."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from ..experiment import ReportCommand
from ..rendering import note
from ..storage import OutputFolder, output_folder
from ._records import Results
from ._results_file import RESULTS_RECORD
from .report import (
    JoinedTable,
    chosen_columns,
    own_report_files,
    report_files,
    terminal_table,
    with_rows,
)


def redraw(options: ReportCommand) -> str:
    """Write the report, and return what a terminal shows of it."""
    paths = [_record_in(Path(given).expanduser()) for given in options.results]
    if len({path.resolve() for path in paths}) < len(paths):
        raise ValueError("The same table is named twice.")
    out = options.out.expanduser() if options.out else None if paths[1:] else paths[0].parent
    with _taken(out, paths, overwrite=options.overwrite) as output, _blaming(paths):
        tables = with_rows(list(map(_read, paths)), options.rows)
        keys = chosen_columns(tables, options.columns)
        if output and not paths[1:]:
            _write(output, report_files(tables[0], keys))
            return terminal_table(tables[0], output.path, keys)
        joined = JoinedTable(dict(zip(_short_names(paths), tables, strict=True)), keys)
        if not output:
            return joined.terminal("--out FOLDER writes it as LaTeX, Markdown and CSV.")
        _write(output, joined.files())
        return joined.terminal(f"The files are in {output.path}")


def _record_in(given: Path) -> Path:
    path = given / RESULTS_RECORD.file if given.is_dir() else given
    if not path.is_file():
        raise FileNotFoundError(f"There is no table's record at {path}.")
    return path


def _read(path: Path) -> Results:
    results = RESULTS_RECORD.read(path)
    if not results.runs and not results.tuning:
        raise ValueError(f"{path} has no finished run yet.")
    return results


def _taken(
    out: Path | None, paths: Sequence[Path], *, overwrite: bool
) -> AbstractContextManager[OutputFolder | None]:
    if out is None:
        return nullcontext()
    record = out / RESULTS_RECORD.file
    if record.exists() and [record.resolve()] != [path.resolve() for path in paths]:
        raise ValueError(f"{out} holds another table's report. Name another folder with --out.")
    return output_folder(out, "report", [RESULTS_RECORD], overwrite)


def _write(output: OutputFolder, files: dict[str, bytes]) -> None:
    if kept := output.replace(files, own_report_files(output)):
        note(f"The files that were replaced are kept in {kept}.")


@contextmanager
def _blaming(paths: Sequence[Path]) -> Iterator[None]:
    try:
        yield
    except (KeyError, IndexError) as error:
        raise ValueError(f"{' or '.join(map(str, paths))} is damaged ({error!r}).") from error


def _short_names(paths: Sequence[Path]) -> list[str]:
    """Name the folders without the path that they share, since the names may reach a paper."""
    places = [p.parent if p.name == RESULTS_RECORD.file else p for p in map(Path.resolve, paths)]
    shared = os.path.commonpath([place.parent for place in places])
    return [place.relative_to(shared).as_posix() for place in places]
