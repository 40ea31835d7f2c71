"""A warning about a model or a data set."""

from collections.abc import Iterable
from typing import Any, Self

from pydantic_core import core_schema


class WarningRecord(str):
    """Holds a warning. It is also the text "kind: detail", as it is printed and stored."""

    kind: str
    detail: str

    def __new__(cls, kind: str, detail: str) -> Self:
        record = super().__new__(cls, f"{kind}: {detail}")
        record.kind, record.detail = kind, detail
        return record

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.kind, self.detail

    @classmethod
    def from_text(cls, text: str) -> Self:
        kind, _, detail = text.partition(": ")
        return cls(kind, detail)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_after_validator_function(cls.from_text, core_schema.str_schema())


def first_of_each_kind(warnings: Iterable[WarningRecord]) -> list[WarningRecord]:
    by_kind: dict[str, WarningRecord] = {}
    for warning in warnings:
        by_kind.setdefault(warning.kind, warning)
    return list(by_kind.values())
