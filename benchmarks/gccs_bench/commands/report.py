"""`gccs report`."""

from ..experiment import ReportCommand, check_own_options
from ..report import claim_report_files, terminal_table, write_report
from ..results import RESULTS_FILE, read_results


def run(options: ReportCommand, command_line: str) -> str:
    check_own_options(options, ())
    path = options.results / RESULTS_FILE if options.results.is_dir() else options.results
    results = read_results(path)
    if not results.runs and not results.tuning:
        raise ValueError(f"{path} has no finished run yet.")
    if path.name != RESULTS_FILE and (path.parent / RESULTS_FILE).exists():
        raise ValueError(f"{path.parent} holds another table's report. Move {path.name} elsewhere.")
    try:
        if not options.overwrite:
            claim_report_files(path)
        write_report(results, path.parent)
    except (KeyError, IndexError) as error:
        raise ValueError(f"{path} is damaged ({error!r}).") from error
    return terminal_table(results, path.parent)
