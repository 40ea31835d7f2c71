"""CONTRIBUTING.md's additions, run where it says that they go."""

import csv
import json
import re

import pytest
import torch
from torch import nn

from gccs_bench import audit
from gccs_bench.cli import main
from gccs_bench.defenses import parts
from gccs_bench.defenses.defense import Defense
from gccs_bench.defenses.parts import PARTS, Context, Part, Penalty, Setting
from gccs_bench.tables import attacks
from gccs_plugin.adversarial.norms import L2, NORMS, Norm
from support import ROOT

pytestmark = pytest.mark.usefixtures("short_search")

QUICK = ["table", "--epochs=3", "--attack-images=30", "--curve-images=10", "--tuning=never"]
QUICK += ["--effort=quick"]


@pytest.fixture(autouse=True)
def scratch_registries(monkeypatch):
    for registry in (attacks.ATTACKS, PARTS, NORMS):
        monkeypatch.setattr(registry, "classes", dict(registry.classes))


def test_the_attack_and_the_defense(tmp_path, capsys):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.DOTALL)
    for block, module in zip(blocks, (attacks, parts), strict=True):
        exec(block, dict(vars(module)))

    z, y = torch.randn(8, 3), torch.arange(8) % 3
    loss = Defense.parse("squeezing=2").loss(Context(0))(nn.Identity(), z, y)
    assert loss.item() == pytest.approx(nn.functional.cross_entropy(z, y) + z.square().sum() / 4)

    rows = ["--defenses=gccs+squeezing", "--attacks=fgsm,torchattacks/FGSM", f"--out={tmp_path}"]
    assert main([*QUICK, *rows]) == 0
    assert "GCCS + Logit squeezing" in capsys.readouterr().out
    (run,) = json.loads((tmp_path / "results.json").read_text())["runs"]
    assert run["outcomes"]["fgsm"] == run["outcomes"]["torchattacks/FGSM"]
    assert "fgsm" in run["curves"] and "fgsm" in run["by_attack"]


def test_a_norm(tmp_path):
    @NORMS.add
    class L4(Norm):
        name, symbol, order = "l4", "L4", 4

        def project(self, ball, points):
            offset = points - ball.centre
            return (ball.centre + offset * (ball.eps / self.size(offset)).clamp(max=1)).clamp(0, 1)

        def steepest(self, gradient, points):
            step = gradient.sign() * gradient.abs() ** (1 / 3)
            return (step / self.size(step)).nan_to_num(0)

        def noise(self, like, eps):
            return eps * self.steepest(torch.randn_like(like), like)

    linear, x = nn.Linear(16, 2), 0.3 + 0.4 * torch.rand(200, 1, 4, 4)
    linear.bias.data = -linear.weight.data.sum(dim=1) / 2
    model = nn.Sequential(nn.Flatten(), linear)
    z = model(x).detach()
    # Hölder: the dual of the 4-norm is the 4/3-norm.
    expected = z.diff().abs().squeeze(1) > 0.05 * linear.weight.diff(dim=0).norm(4 / 3)
    assert 20 < expected.sum() < 180
    assert torch.equal(audit(model, x, z.argmax(dim=1), eps=0.05, norm="l4").survived, expected)

    options = ["--norm=l4", "--eps=0.2", "--defenses=pgd-at", f"--out={tmp_path}"]
    assert main([*QUICK, *options, "--attacks=pgd"]) == 2
    assert main([*QUICK, *options, "--attacks="]) == 0
    (row,) = csv.DictReader((tmp_path / "table.csv").read_text().splitlines())
    assert row["norm"] == "l4" and 0 < float(row["worst_case"]) < float(row["clean_attacked"])


@pytest.mark.parametrize(
    ("base", "members", "message"),
    [
        (Part, {"name": "new", "title": "New"}, "adds nothing to a loss"),
        (Penalty, {"name": "new", "title": "New"}, "lacks a setting"),
        (Penalty, {"name": "new", "setting": Setting("λ", (), 1)}, "lacks title, penalty"),
        (parts.Jacobian, {}, "a name of its own"),
    ],
)
def test_a_half_made_part_fails_at_once(base, members, message):
    with pytest.raises(TypeError, match=message):
        PARTS.add(type(base)("New", (base,), members))


def test_a_half_made_norm_or_grid_fails_at_once():
    with pytest.raises(TypeError, match="noise, project, steepest"):
        NORMS.add(type(L2)("New", (Norm,), {"name": "new", "symbol": "N", "order": 3}))
    with pytest.raises(ValueError, match="as many trials"):
        Setting("λ", (1, 2, 3), 1)
