"""Users' text, kept as text wherever it is written."""

_FORMULA_STARTS = ("=", "+", "-", "@")


def one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)


def csv_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{one_line(text)}" if text.lstrip().startswith(_FORMULA_STARTS) else one_line(text)
