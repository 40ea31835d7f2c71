"""The report as one HTML page that needs no other file."""

import base64
import json
from importlib.resources import files

import jinja2
import numpy as np

from .._results import Json
from ._layout import TEXT_COLUMNS, lay_out
from ._summary import Row, rows_of


def html_page(results: Json, pictures: dict[str, bytes]) -> str:
    source = (files(__package__) / "report.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    rows = [row for row in rows_of(results) if not row.collapsed]
    return template.render(
        layout=lay_out(results),
        text_columns=TEXT_COLUMNS,
        rows=rows,
        geometry=[(row.title, _geometry(row)) for row in rows],
        pictures={name: base64.b64encode(png).decode() for name, png in pictures.items()},
        results=results,
        class_names=results["protocol"]["data"]["class_names"],
        protocol=json.dumps(results["protocol"], indent=2, ensure_ascii=False),
        environments=sorted({run["environment"] for run in results["runs"]}),
    )


def _geometry(row: Row) -> list[str]:
    measures = [run["outputs"] | run["outputs"].get("gaussian", {}) for run in row.runs]
    columns = (
        [measure.get(name) for measure in measures]
        for name in ("separability", "offset", "spread", "kurtosis")
    )
    return ["–" if None in values else f"{np.mean(values):.1f}" for values in columns]
