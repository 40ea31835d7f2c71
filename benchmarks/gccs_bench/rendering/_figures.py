"""How figures look and are saved. matplotlib is imported only when one is."""

import io
import warnings
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # A $ in a name is only a $.
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # Publishers refuse the default Type 3 fonts.
}


def encoded(figure: "Figure", kind: str) -> bytes:
    import matplotlib

    file = io.BytesIO()
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The page's own text has the name.
        undated = {"CreationDate": None} if kind == "pdf" else {}
        figure.savefig(file, format=kind, dpi=100, metadata=undated)
    figure.set_layout_engine("none")  # Laying it out takes as long as drawing it, so do that once.
    return file.getvalue()
