"""How every study records and prints: a JSON line for each measurement, and Markdown tables."""

import argparse
import json
import platform
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gccs_bench.measures import Comparison, paired_difference
from gccs_bench.storage.records import to_json
from gccs_bench.tables.records import Outcomes

RESULTS = Path(__file__).parent.parent / "results"

Record = dict[str, Any]


@dataclass(frozen=True)
class Records:
    path: Path

    def read(self, **key: Any) -> list[Record]:
        """Those that have all of `key`."""
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        return [record for record in map(json.loads, lines) if key.items() <= record.items()]

    def grouped(self, *names: str, **key: Any) -> dict[tuple[Any, ...], list[Record]]:
        groups = defaultdict(list)
        for record in self.read(**key):
            groups[tuple(record[name] for name in names)].append(record)
        return dict(groups)

    def forget(self, **key: Any) -> None:
        """Drop those that have all of `key`, so that they are measured again."""
        lines = self.path.read_text().splitlines(keepends=True) if self.path.exists() else []
        kept = (line for line in lines if not key.items() <= json.loads(line).items())
        self.path.write_text("".join(kept))

    def once(self, key: Record, measure: Callable[..., Record], *arguments: Any) -> Record:
        """The record with this key. It is measured only if the file lacks it."""
        if not self.read(**key):
            threads, version = torch.get_num_threads(), torch.__version__
            machine = f"{platform.machine()}, {threads} threads, torch {version}"
            line = to_json(key | measure(*arguments) | {"machine": machine})
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a") as file:
                file.write(line + "\n")
        return self.read(**key)[0]


def study_parser(description: str | None, name: str) -> argparse.ArgumentParser:
    """Its `records` option holds the study's Records."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--out",
        dest="records",
        metavar="FILE",
        type=lambda text: Records(Path(text)),
        default=Records(RESULTS / f"{name}.jsonl"),
        help="what it already holds is not measured again, so name a new file to measure afresh",
    )
    return parser


def fair_clock(device: torch.device) -> Callable[[], float]:
    """On one thread, the processor's time is the clock's, less any wait for other programs."""
    is_alone = device.type == "cpu" and torch.get_num_threads() == 1
    return time.process_time if is_alone else time.perf_counter


def print_table(rows: Iterable[Mapping[str, object]]) -> None:
    rows = list(rows)
    header = list(dict.fromkeys(name for row in rows for name in row))
    body = ([_cell(row.get(name, "")) for name in header] for row in rows)
    for cells in (header, ["---"] * len(header), *body):
        print("|", " | ".join(cells), "|")
    print()


def percent(records: list[Record], column: str) -> float:
    """The mean of stored outcomes."""
    return 100 * float(_outcomes(records, column).mean())


def lead(ours: list[Record], theirs: list[Record], column: str) -> str:
    """The paired difference, with its 95% interval, on the seeds that both have."""
    seeds = sorted({record["seed"] for record in ours} & {record["seed"] for record in theirs})
    by_seed = ({record["seed"]: record for record in side} for side in (ours, theirs))
    first, second = (_outcomes([side[seed] for seed in seeds], column) for side in by_seed)
    return signed(paired_difference(first, second))


def signed(gap: Comparison) -> str:
    low, high = gap.interval
    return f"{100 * gap.difference:+.1f} ({100 * low:+.1f}, {100 * high:+.1f})"


def _outcomes(records: list[Record], column: str) -> np.ndarray:
    return np.stack([Outcomes(**record[column]).unpacked() for record in records])


def _cell(value: object) -> str:
    if isinstance(value, list):
        return "; ".join(map(_cell, value))
    return str(float(f"{value:.5g}") if isinstance(value, float) else value)
