import pytest

from processes import python
from support import ROOT


@pytest.mark.slow
def test_everything_on_a_simulated_accelerator(monkeypatch):
    monkeypatch.setenv("GCCS_SIMULATE_DEVICE", "1")
    printed = python("-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/device", cwd=ROOT)
    assert "passed" in printed and "skipped" not in printed
