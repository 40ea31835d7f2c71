import json
import sys

import pytest
import torch

from studies import fast_preset, gpu_check


def test_without_a_gpu_it_says_so(in_tmp, monkeypatch, capsys):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    assert gpu_check.main([]) == 1
    assert "no GPU" in capsys.readouterr().out and not list(in_tmp.iterdir())


@pytest.mark.slow
def test_the_small_version(in_tmp):
    status, parts = gpu_check.main(["--small"]), json.loads((in_tmp / "gpu-check.json").read_text())
    parts = parts["parts"]
    assert status == 0 and {"bf16", "fp16", "compile"} < parts.keys(), parts
    assert "GCCS" in "".join(parts["table"]["printed"])
    assert parts["adversarial_step"]["without_graphs"]["times_faster"] > 0
    assert parts["audit"]["audit"]["standing"] <= parts["audit"]["AutoAttack"]["standing"]


def test_a_skipped_test_has_not_passed(in_tmp):
    tests = in_tmp / "test_two.py"
    tests.write_text("import pytest\ndef test_runs(): pass\ndef test_skips(): pytest.skip()\n")
    assert not gpu_check.tests_passed(in_tmp, tests)["passed"]
    assert gpu_check.tests_passed(in_tmp, tests, "runs")["passed"]


@pytest.mark.slow
def test_the_fast_preset_in_small(in_tmp, monkeypatch):
    flags = ["--dataset=digits", "--model=small", "--epochs=8", "--batch-size=32", "--images=2"]
    monkeypatch.setattr(sys, "argv", ["study", *flags, "--augmentation=none", "--out=fast.jsonl"])
    fast_preset.main()
    record = json.loads((in_tmp / "fast.jsonl").read_text())
    assert record["clean"] > 90 and record["audit"]["standing"] == record["AutoAttack"]["standing"]
