"""HTML pages that need no other file. Each extends `page.html.jinja`."""

import base64
from typing import Any

import jinja2

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.filters["png"] = lambda image: (
    f"data:image/png;base64,{base64.b64encode(image).decode()}"
)


def page(name: str, **values: Any) -> bytes:
    return _TEMPLATES.get_template(f"{name}.html.jinja").render(values).encode()
