"""Attacks by class name and by module:function, other norms, and several budgets."""

import re
from pathlib import Path

import numpy as np
import pytest
import torchattacks

import gccs_bench
from gccs_adapters.attacks.by_name import BY_TOOLKIT
from gccs_bench.cli import main
from gccs_bench.training.trainer import Trainer
from support import ROOT, bits, csv_in, results_in

pytestmark = pytest.mark.usefixtures("in_tmp", "short_search")

QUICK = ["table", "--attack-images=30", "--curve-images=0", "--out=out"]
QUICK += ["--effort=quick"]
# The toolkits' own defaults take minutes.
SHORT = {
    "art/AutoConjugateGradient": "max_iter = 10\nnb_random_init = 1",
    "art/AutoProjectedGradientDescent": "max_iter = 10\nnb_random_init = 1",
    "art/RescalingAutoConjugateGradient": "max_iter = 10\nnb_random_init = 1",
    "art/BoundaryAttack": "max_iter = 3",
    "art/CarliniL2Method": "binary_search_steps = 1\nmax_iter = 2",
    "art/CarliniLInfMethod": "max_iter = 2\ninitial_const = 5.0\ndecrease_factor = 0.3",
    "art/CarliniL0Method": "binary_search_steps = 1\nmax_iter = 2",
    "art/ElasticNet": "binary_search_steps = 1\nmax_iter = 3",
    "art/PixelAttack": "es = 1\nth = 1\nmax_iter = 1",
    "torchattacks/EADEN": "binary_search_steps = 1\nmax_iterations = 10",
    "torchattacks/EADL1": "binary_search_steps = 1\nmax_iterations = 10",
    "art/DeepFool": "max_iter = 3",
    "art/HopSkipJump": "max_iter = 2\nmax_eval = 100",
    "art/NewtonFool": "max_iter = 3",
    "art/SignOPTAttack": "max_iter = 1\nnum_trial = 5\nk = 5",
    "art/SimBA": "max_iter = 20",
    "art/ThresholdAttack": "es = 1\nth = 20\nmax_iter = 1",
    "art/UniversalPerturbation": 'max_iter = 1\nattacker = "fgsm"',
    "art/VirtualAdversarialMethod": "max_iter = 1",
    "art/ZooAttack": "max_iter = 2\nnb_parallel = 16",
    "torchattacks/Square": "n_queries = 30",
}


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(Trainer, "fit", lambda *_, **__: pytest.fail("It trained."))


def documented(norm):
    """docs/attacks.md's lists: a row for each toolkit and set of norms."""
    page = (ROOT / "docs/attacks.md").read_text()
    rows = re.findall(r"^\| `(art|torchattacks)/` \| ([^|]+) \| ([^|]+) \|$", page, re.MULTILINE)
    symbol = {"linf": "L∞"}.get(norm, norm.upper())
    return [
        f"{toolkit}/{name}"
        for toolkit, norms, names in rows
        if symbol in norms
        for name in re.findall(r"\w+", names)
    ]


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.15), ("l2", 1.2)])
@pytest.mark.slow
def test_every_class_of_both_toolkits_is_a_column_or_is_refused(digits, capsys, norm, eps):
    x, y = digits.train.sample(600).tensors()
    x = x.expand(-1, 3, -1, -1)  # Some attacks assume colour.
    np.savez("rgb.npz", x_train=x[100:], y_train=y[100:], x_test=x[:100], y_test=y[:100])
    assert main(["train", "--dataset=rgb.npz", "--defense=cross-entropy", "--out=m"]) == 0
    options = ["--dataset=rgb.npz", "--defenses=none", "--checkpoint=m", "--attack-images=4"]
    options = [*QUICK, *options, f"--norm={norm}", f"--eps={eps}"]

    every = {f"{kit}/{name}" for kit, kind in BY_TOOLKIT.items() for name in kind.classes()}
    working = documented(norm)
    assert len(every) > 80 and len(working) > 20 and set(working) <= every
    for name in sorted(every - set(working)):
        assert main([*options, f"--attacks={name}"]) == 2, name
        assert name in capsys.readouterr().err.splitlines()[-1]
        assert not Path("out").exists()

    tables = "".join(f'["{name}"]\n{SHORT[name]}\n' for name in SHORT.keys() & working)
    Path("short.toml").write_text(tables)
    assert main([*options, f"--attacks={','.join(working)}", "--config=short.toml"]) == 0
    (run,), (row,) = results_in("out")["runs"], csv_in("out")
    for name in working:
        assert (bits(run["outcomes"]["worst_case"]) <= bits(run["outcomes"][name])).all()
        assert name in run["by_attack"] and name in row
    assert sum(run["outcomes"][name]["correct"] < 4 for name in working) > len(working) / 2


@pytest.mark.parametrize(("norm", "eps"), [("l1", 1.5), ("l0", 2)])
def test_a_table_in_a_sparse_norm(saved, norm, eps):
    working = documented(norm)
    tables = "".join(f'["{name}"]\n{SHORT[name]}\n' for name in SHORT.keys() & working)
    Path("short.toml").write_text(tables)
    options = [*QUICK, *saved, f"--norm={norm}", f"--eps={eps}"]
    assert main([*options, "--curve-images=5"]) == 0
    (row,) = csv_in("out")
    assert ("pgd" in row) == (norm == "l1") and "effort: quick" in Path("out/table.md").read_text()
    assert 0 < float(row["worst_case"]) < float(row["clean_attacked"])

    named = [f"--attacks={','.join(working)}", "--config=short.toml", "--attack-images=3"]
    assert main([*options, *named, "--overwrite"]) == 0
    assert len(working) > 2 and set(working) <= results_in("out")["runs"][0]["by_attack"].keys()


def test_a_column_is_the_toolkits_own_attack_with_the_options_given(saved, digits):
    Path("run.toml").write_text('["torchattacks/BIM"]\nsteps = 2\nalpha = "8/255"\n')
    options = ["--attacks=torchattacks/BIM", "--config=run.toml", "--attack-images=200"]
    assert main([*QUICK, *saved, *options]) == 0
    (run,) = results_in("out")["runs"]
    model, (x, y) = gccs_bench.load(f"out/{run['checkpoint']}"), digits.test.sample(200).tensors()
    moved = torchattacks.BIM(model, eps=0.1, alpha=8 / 255, steps=2)(x, y)
    expected = (model(x).argmax(dim=1) == y) & (model(moved).argmax(dim=1) == y)
    assert 20 < expected.sum() < 180
    assert bits(run["outcomes"]["torchattacks/BIM"]).tolist() == expected.tolist()
    assert "alpha=0.03137, steps=2" in Path("out/table.md").read_text()


def own_attack(name, body):
    Path(f"{name}.py").write_text(f"import torch\ndef run(model, x, y, eps, size=1):\n    {body}\n")
    return f"--attacks={name}:run"


def test_an_own_attack_lowers_the_worst_case_where_the_audit_is_blind():
    """The model is wrong only where every pixel is one exact step up, and has no gradient there."""
    Path("trapdoor.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.head = torch.nn.Linear(64, 10)\n"
        "    def forward(self, x):\n"
        "        x = x.flatten(1)\n"
        "        shut = ((x * 16 % 1 - 0.0123).abs() < 1e-3) | (x > 0.999)\n"
        "        return self.head(10 * x * (1 - 2 * shut.all(dim=1, keepdim=True).float()))\n"
    )
    attack = own_attack("key", "return (x + size / 16).clamp(0, 1).numpy()")
    Path("run.toml").write_text('["key:run"]\nsize = 0.0123\n')
    rows = ["--model=trapdoor:Net", "--defenses=cross-entropy", "--tuning=never", "--eps=0.001"]
    assert main([*QUICK, *rows, attack, "--config=run.toml", "--device=cpu"]) == 0
    (run,) = results_in("out")["runs"]
    assert run["by_attack"]["restarts"] > 0.7  # That is the quick audit's last stage.
    assert run["outcomes"]["worst_case"]["correct"] == run["outcomes"]["key:run"]["correct"] == 0


def test_an_own_attack_cannot_touch_the_model_or_the_data(saved):
    body = "[w.data.zero_() for w in model.parameters()]; y.zero_()"
    body += "; kept = x.clone(); x.zero_(); return kept"
    assert main([*QUICK, *saved, own_attack("vandal", body)]) == 0
    outcomes = results_in("out")["runs"][0]["outcomes"]
    assert outcomes["vandal:run"]["correct"] == bits(outcomes["clean"])[:30].sum() > 25


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        ("greedy", "return (x + 1.01 * eps).clamp(0, 1)", "exceeded its linf budget"),
        ("in_place", "return x.add_(2 * eps).clamp_(0, 1)", "exceeded its linf budget"),
        ("unclipped", "return x - eps", "outside [0, 1]"),
        ("not_a_number", "return x * torch.nan", "NaN"),
        ("short", "return x[:1]", "shape (1, 1, 8, 8)"),
        ("pair", "return x, y", "a tuple"),
        ("crashing", "return {}['key']", "KeyError"),
    ],
)
def test_a_broken_attack_is_named_before_any_training(no_training, capsys, name, body, message):
    assert main([*QUICK, own_attack(name, body)]) == 2
    last = capsys.readouterr().err.splitlines()[-1]
    assert f"{name}:run" in last and message in last and not Path("out").exists()


def test_an_attack_that_cheats_only_later_is_caught_too(saved, capsys):
    body = "x[-1] = (x[-1] + 2 * eps * (len(x) > 2)).clamp(0, 1); return x"
    assert main([*QUICK, *saved, own_attack("late", body)]) == 2
    assert "late:run exceeded" in capsys.readouterr().err and not results_in("out")["runs"]


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        ("--attacks torchattacks/PGDL2", "", "for l2, and the norm here is linf"),
        ("--attacks torchattacks/FGSM --norm l2 --eps 1", "", "for linf, and the norm here is l2"),
        ("--attacks art/SquareAtack", "", "SquareAttack"),
        ("--attacks foolbox/PGD", "", "torchattacks/APGD"),
        ("--attacks math:sqrt", "", "(model, x, y, eps)"),
        ("--attacks torchattacks/APGD", '["torchattacks/APGD"]\nstep = 5', "steps"),
        ("--attacks torchattacks/APGD", '["torchattacks/APGD"]\neps = 0.3', "from the table"),
        ("--attacks torchattacks/APGD", '["torchattacks/APGD"]\nsteps = "a"', "APGD failed"),
        ("--attacks torchattacks/PGD", '["torchattacks/PGD"]\nrandom_start = "no"', "like True"),
        ("--attacks pgd", "[pgd]\nrandom-start = 'no'", "boolean"),
        ("--attacks pgd", "[pgd]\nrestarts = 2", "random_start"),
        ("--norm l2", "", "needs --eps"),
        ("--norm l2 --eps 8", "", "any image"),
        ("--eps 0.1,8", "", "8/255"),
    ],
)
def test_refusals_come_before_any_training(no_training, capsys, arguments, config, message):
    Path("run.toml").write_text(config)
    assert main([*QUICK, *arguments.split(), "--config=run.toml"]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1] and not Path("out").exists()


@pytest.mark.parametrize("toolkit", ["art", "torchattacks"])
@pytest.mark.slow
def test_l2_runs_through_the_whole_table(digits, toolkit):
    rows = ["--defenses=cross-entropy,pgd-at", "--epochs=6", "--train-attack-steps=2"]
    options = ["--norm=l2", "--eps=0.6", "--tuning=never", f"--toolkit={toolkit}"]
    assert main([*QUICK, *rows, *options, "--curve-images=10", "--attack-images=100"]) == 0
    plain, robust = results_in("out")["runs"]
    x, y = digits.test.sample(100).tensors()
    report = gccs_bench.audit(
        gccs_bench.load(f"out/{robust['checkpoint']}"), x, y, eps=0.6, norm="l2", effort="quick"
    )
    left = [run["outcomes"]["worst_case"]["correct"] for run in (plain, robust)]
    assert left[0] + 10 < left[1] == pytest.approx(100 * report.robust, abs=2)
    for name in ("pgd", "tgsm"):
        assert left[0] <= plain["outcomes"][name]["correct"] < 90
        assert [eps for eps, _ in plain["curves"][name]] == pytest.approx(
            [0, 0.15, 0.3, 0.6, 0.9, 1.2]
        )
    text = Path("out/table.md").read_text()
    assert "L2 0.6" in text and "L∞" not in text + Path("out/report.html").read_text()


def test_a_list_of_budgets_gives_a_block_for_each(saved, capsys):
    assert main([*QUICK, *saved, "--eps=0.08,8/255,0.15"]) == 0
    printed, rows = capsys.readouterr().out, csv_in("out")
    assert re.findall(r"accuracy in % at L∞ (\S+)", printed) == ["0.08", "8/255", "0.15"]
    assert [float(row["eps"]) for row in rows] == [0.08, 8 / 255, 0.15]
    middle, small, large = (float(row["worst_case"]) for row in rows)
    assert small > middle > large and [bool(row["jsma"]) for row in rows] == [True, False, False]
    assert main([*QUICK, *saved, "--eps=8/255", "--out=single"]) == 0
    (single,) = csv_in("single")
    assert all(single[name] == rows[1][name] for name in ("pgd", "tgsm", "worst_case"))
