"""The report as one HTML page that needs no other file."""

import base64
from dataclasses import astuple
from importlib.resources import files

import jinja2
import numpy as np

from ..public_paths import public_command
from ..results import Results, to_json
from ._layout import TEXT_COLUMNS, lay_out
from ._reading import actions, findings
from ._short_table import short_blocks
from ._summary import Row, rows_of


def html_page(results: Results, pictures: dict[str, bytes]) -> str:
    source = (files(__package__) / "report.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined)
    rows = [row for row in rows_of(results) if not row.collapsed]
    return template.render(
        short_blocks=short_blocks(results),
        layout=lay_out(results),
        text_columns=TEXT_COLUMNS,
        rows=rows,
        geometry=[(row.label, _geometry(row)) for row in rows],
        pictures={name: base64.b64encode(png).decode() for name, png in pictures.items()},
        results=results,
        findings=findings(results),
        actions=actions(results),
        commands=list(map(public_command, results.commands)),
        class_names=results.protocol.data.class_names,
        protocol=to_json(results.protocol, indent=2, ensure_ascii=False),
        environments=sorted({run.environment for run in results.runs}),
    )


def _geometry(row: Row) -> list[str]:
    summaries = [run.outputs for run in row.runs if run.outputs]
    fits = [astuple(one.gaussian) if one.gaussian else (None,) * 3 for one in summaries]
    # None becomes NaN.
    table = np.array(
        [(one.separability, *fit) for one, fit in zip(summaries, fits, strict=True)], float
    )
    return ["–" if np.isnan(mean) else f"{mean:.1f}" for mean in table.mean(axis=0)]
