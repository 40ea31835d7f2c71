"""Rendering self-contained HTML pages and their figures."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import jinja2

if TYPE_CHECKING:
    from matplotlib.figure import Figure


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.filters["png"] = lambda image: (
    f"data:image/png;base64,{base64.b64encode(image).decode()}"
)


def page(name: str, **values: Any) -> bytes:
    """Render the template of this name, and return the page in UTF-8."""
    return _TEMPLATES.get_template(f"{name}.html.jinja").render(values).encode()


STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A $ in a name is only a $.
    "text.usetex": False,
    "font.size": 9,
    "axes.titley": 1.0,  # Otherwise every drawing measures the axes to place the title.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # Publishers refuse the default Type 3 fonts.
}


@contextmanager
def styled() -> Iterator[None]:
    """Apply the reports' matplotlib style inside the block."""
    import matplotlib

    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The page's own text has the name.
        yield


def encoded(figure: "Figure", kind: str, dpi: int = 100) -> bytes:
    """Return a figure as the bytes of a file of this kind, such as "png" or "pdf"."""
    file = io.BytesIO()
    with styled():
        undated = {"CreationDate": None} if kind == "pdf" else {}
        figure.savefig(file, format=kind, dpi=dpi, metadata=undated)
    # The layout takes as long as the drawing, so later saves skip it. With the engine "none" in
    # place of None, they would still draw the figure twice.
    figure.set_layout_engine(None)
    return file.getvalue()
