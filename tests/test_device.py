from support import ONE_THREAD, ROOT, python


def test_everything_on_a_simulated_accelerator(monkeypatch):
    monkeypatch.setitem(ONE_THREAD, "GCCS_SIMULATE_DEVICE", "1")
    printed = python("-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/device", cwd=ROOT)
    assert "passed" in printed and "skipped" not in printed
