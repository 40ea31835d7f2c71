"""Redraw a table's report from its results.json, without training."""

import argparse
from pathlib import Path

from ..report import terminal_table, write_report
from ..results import read_results


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, help="a results.json, or the folder that holds it")


def run(options: argparse.Namespace) -> str:
    options.config.check_tables(())
    path = options.results / "results.json" if options.results.is_dir() else options.results
    results = read_results(path)
    if not results.runs and not results.tuning:
        raise ValueError(f"{path} has no finished run yet.")
    if path.name != "results.json" and (path.parent / "results.json").exists():
        raise ValueError(f"{path.parent} holds another table's report. Move {path.name} elsewhere.")
    try:
        write_report(results, path.parent)
    except (KeyError, IndexError) as error:
        raise ValueError(f"{path} is damaged ({error!r}).") from error
    return f"{terminal_table(results)}\nWrote the report to {path.parent}"
