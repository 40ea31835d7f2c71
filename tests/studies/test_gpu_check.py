import json

import pytest
import torch

from studies import gpu_check


def test_without_a_gpu_it_says_so(in_tmp, monkeypatch, capsys):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    assert gpu_check.main([]) == 1
    assert "no GPU" in capsys.readouterr().out and not list(in_tmp.iterdir())


@pytest.mark.slow
def test_the_small_version(in_tmp):
    status, parts = gpu_check.main(["--small"]), json.loads((in_tmp / "gpu-check.json").read_text())
    parts = parts["parts"]
    assert status == 0 and len(parts) == 5, parts
    assert "GCCS" in "".join(parts["table"]["printed"])
    assert parts["step_cost"]["ratio"] > 0 and parts["throughput"]["ours_accuracy"] > 50
    assert parts["audit"]["audit"]["standing"] <= parts["audit"]["AutoAttack"]["standing"]
