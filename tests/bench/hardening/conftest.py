import pytest

from gccs_bench.hardening import pipeline


@pytest.fixture(autouse=True)
def no_figure(monkeypatch):
    """Drawing it takes longer than hardening these networks."""
    monkeypatch.setattr(pipeline, "history_figure", lambda _: b"no figure")
