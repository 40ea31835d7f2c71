"""What the benchmark scripts share: one JSON line for each finished measurement."""

import json
import platform
from pathlib import Path
from typing import Any

import torch

RESULTS = Path(__file__).parent / "results"

Record = dict[str, Any]


def read(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def has(path: Path, key: Record) -> bool:
    return any(key.items() <= record.items() for record in read(path))


def append(path: Path, record: Record) -> None:
    machine = f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    line = json.dumps({**record, "machine": machine})
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(line + "\n")
    print(line, flush=True)
