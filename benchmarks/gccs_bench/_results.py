"""results.json: reading, writing and the packing of per-image outcomes."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from gccs_plugin._storage import write_atomically

FORMAT = "gccs-table"
FORMAT_VERSION = 1

Json = dict[str, Any]


def pack(outcomes: Tensor) -> Json:
    """One bit for each image, first image in the highest bit, as hexadecimal."""
    bits = np.packbits(outcomes.numpy()).tobytes().hex()
    return {"correct": int(outcomes.sum()), "images": len(outcomes), "bits": bits}


def unpack(packed: Json) -> np.ndarray:
    return np.unpackbits(np.frombuffer(bytes.fromhex(packed["bits"]), np.uint8))[: packed["images"]]


def read_results(path: Path) -> Json:
    try:
        results = json.loads(path.read_bytes())
        ours, newer = results["format"] == FORMAT, results["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or `gccs table` did not write it.") from error
    if not ours or not {"protocol", "commands", "tuning", "runs"} <= results.keys():
        raise ValueError(f"{path} is damaged, or `gccs table` did not write it.")
    if newer:
        raise ValueError(
            f"{path} has format version {results['format_version']}, newer than this release's "
            f"{FORMAT_VERSION}. Upgrade gccs-plugin."
        )
    return results


def write_results(path: Path, results: Json) -> None:
    """One line for each run: indenting them would take a line for every number."""
    head = {"format": FORMAT, "format_version": FORMAT_VERSION, **results}
    runs = ",\n".join(f"    {json.dumps(run)}" for run in head.pop("runs"))
    fields = "".join(f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in head.items())
    write_atomically(path, f'{{\n{fields}  "runs": [\n{runs}\n  ]\n}}\n'.encode())
