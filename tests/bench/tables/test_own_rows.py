"""A user's loss, network and transform as rows."""

import sys
from pathlib import Path

import pytest
import torch

import gccs_bench
import gccs_plugin
from gccs_bench.cli import main
from gccs_bench.training.trainer import Trainer
from support import accuracy, bits, results_in

CODE = """
import torch
from torch import nn
from torch.nn.functional import cross_entropy

CALLS, RANGES = set(), []

def loss(model, x, y, eps, norm, repeats=3, power=1):
    CALLS.add((eps, norm, len(range(repeats)), power))
    return cross_entropy(model(x), y)

def plain(model, x, y):
    return cross_entropy(model(x), y)

def invert(x):
    RANGES.extend([x.min().item(), x.max().item()])
    return x.neg_().add_(1)

def blank_top(x):
    return x * (torch.arange(8) >= 4).view(8, 1)

def rounded(x):
    return x.round()

def cut(x):
    return x.detach()

def flip(x):
    return x.flip(3) if torch.rand(()) < 0.001 else x

def crop(x):
    return x[..., 1:]

class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(8, 8))
    def forward(self, x):
        return x * self.gain

class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.hidden, self.fc = nn.Linear(64, 32), nn.Linear(32, num_classes)
    def forward(self, x):
        if x.dim() == 4:
            RANGES.extend([x.min().item(), x.max().item()])
        return self.fc(self.hidden(x.flatten(1)).relu())
"""
QUICK = {"epochs": 3, "attacks": "pgd", "steps": 3, "attack_images": 20, "curve_images": 0}
QUICK |= {"effort": "quick", "tuning": "never", "out": "out", "learning_rate": 0.01}
TUNED = {"tuning": "always", "tune": "setting", "tune_for_clean": True, "trial_repeats": 1}


@pytest.fixture(autouse=True)
def mine(in_tmp, monkeypatch):
    Path("mine.py").write_text(CODE)
    monkeypatch.syspath_prepend(in_tmp)
    yield __import__("mine")
    sys.modules.pop("mine", None)


def table(rows, **flags):
    """`rows` has each row's options."""
    gccs_bench.table(**QUICK | {"defenses": list(rows), "options": rows} | flags)
    return {run["row"]: run for run in results_in(flags.get("out", "out"))["runs"]}


def correct(model, digits):
    return round(450 * accuracy(model, *digits.test.tensors()))


def load(run, **code):
    return gccs_bench.load(Path("out", run["checkpoint"]), **code)


def test_a_loss_gets_the_threat_its_keywords_and_its_grid(mine):
    options = {"setting": "repeats", "grid": [1, 2, 4, 8], "power": 2}
    run = table({"mine:loss": options}, **TUNED, eps=0.5, norm="l2", epochs=1)["mine:loss"]
    assert {(0.5, "l2", repeats, 2) for repeats in (1, 2, 4, 8)} == mine.CALLS
    tuning = results_in("out")["tuning"]["mine:loss"]
    assert {trial["learning_rate"] for trial in tuning["trials"]} == {0.01}
    assert run["setting"].startswith(f"repeats {tuning['pick']:g},")


def test_a_flag_may_switch_off_a_files_tuning(mine):
    text = (
        '["mine:loss"]\nsetting = "repeats"\ngrid = [1, 2, 4, 8]\nmodel = "mine:Net"\nhead = "fc"'
    )
    Path("run.toml").write_text(text)
    table({}, defenses="mine:loss", config="run.toml")
    # The loss is trained with its default, and fingerprinted with the grid's largest value.
    assert {(0.1, "linf", 3, 1), (0.1, "linf", 8, 1)} == mine.CALLS and mine.RANGES


def test_a_title_alone_trains_nothing(monkeypatch):
    rows = {"mine:loss": {}, "gccs": {}}
    before = table(rows)
    monkeypatch.delattr(Trainer, "fit")
    after = table({name: {"title": name.upper()} for name in rows})
    assert after == {name: run | {"title": name.upper()} for name, run in before.items()}
    assert not Path("out/earlier").exists()
    given = Path("out", before["gccs"]["checkpoint"])
    runs = table({given.name: {"title": "Saved"}}, defenses="none", checkpoint=given, steps=2)
    assert [run["title"] for run in runs.values()] == ["MINE:LOSS", "GCCS", "Saved"]


def test_a_title_keeps_the_shipped_trials():
    options = {"gccs": {"title": "Theirs"}}
    gccs_bench.table(defenses="gccs", options=options, tune_only=True, out="titled")
    gccs_bench.table(defenses="gccs", tune_only=True, out="plain")
    assert results_in("titled")["tuning"] == results_in("plain")["tuning"]


def test_a_transform_sees_pixels_and_stays_with_the_checkpoint(mine, digits):
    runs = table({"gccs": {"transform": "mine:invert"}, "mine:plain": {"transform": "mine:Gain"}})
    assert (min(mine.RANGES), max(mine.RANGES)) == (0, 1)
    run = runs["gccs"]
    model, x = load(run, transform=mine.invert), digits.test.tensors()[0]
    assert correct(model, digits) == run["outcomes"]["clean"]["correct"] > 350
    mean, std = (torch.as_tensor(part).view(-1, 1, 1) for part in digits.statistics)
    torch.testing.assert_close(model(x), model.backbone.network((1 - x - mean) / std))
    assert load(runs["mine:plain"], transform=mine.Gain).backbone.transform.function.gain.std() > 0

    with pytest.raises(ValueError, match="through the transform mine:invert"):
        load(run)
    with pytest.raises(ValueError, match="outputs differ"):
        load(run, transform=mine.rounded)
    with pytest.raises(ValueError, match="differ"):
        gccs_plugin.load(Path("out", run["checkpoint"]), backbone=model.backbone.network)


def test_the_attacks_go_through_the_transform():
    run = table({"gccs": {"transform": "mine:rounded"}}, eps=0.3)["gccs"]
    assert run["outcomes"]["worst_case"]["correct"] < run["outcomes"]["pgd"]["correct"]
    assert "--attacks" in " ".join(run["warnings"]) and "surrogate=" not in str(run["warnings"])


def test_a_transform_that_is_seldom_random_records_no_outputs(mine):
    run = table({"gccs": {"transform": "mine:flip"}}, epochs=1)["gccs"]
    load(run, transform=lambda x: x.flip(3))


def test_fine_tuned_rows_go_on_from_the_baselines_network(mine, digits):
    own = {"model": "mine:Net", "head": "fc", "transform": "mine:invert"}
    rows = {"cross-entropy": own, "gccs:fine-tuned": {}}
    runs = table(rows | {"jacobian:fine-tuned": {"transform": "mine:blank_top"}})
    for name, transform in (("gccs", mine.invert), ("jacobian", mine.blank_top)):
        run = runs[f"{name}:fine-tuned"]
        model = load(run, backbone=mine.Net(10), transform=transform)
        assert correct(model, digits) == run["outcomes"]["clean"]["correct"]
    with pytest.raises(ValueError, match="Give its options again"):
        table({"mmc:fine-tuned": {}})


def test_a_rows_built_in_model_loads_by_itself(digits):
    run = table({"gccs": {"model": "small"}, "mmc": {}}, model="mine:Net", head="fc")["gccs"]
    assert correct(load(run), digits) == run["outcomes"]["clean"]["correct"]


def test_an_edit_measures_its_row_alone_again():
    Path("steps.py").write_text("def scale(x):\n    return x\n")
    rows = {"cross-entropy": {}, "mine:plain": {"transform": "steps:scale"}}
    before = table(rows, normalization="none")
    assert before["mine:plain"]["outputs"] == before["cross-entropy"]["outputs"]
    Path("steps.py").write_text("def scale(x):\n    return x * x\n")
    with pytest.raises(ValueError, match="leave out --reaudit"):
        table(rows, normalization="none", reaudit=True)
    after = table(rows, normalization="none")
    assert after["cross-entropy"] == before["cross-entropy"]
    assert after["mine:plain"]["outputs"] != before["mine:plain"]["outputs"]


def test_an_edited_factory_is_not_attacked_with_the_old_weights():
    flags = {"model": "mine:Net", "head": "fc"}
    table({"gccs": {}}, **flags)
    Path("mine.py").write_text(CODE.replace(".relu()", ".sigmoid()"))
    with pytest.raises(ValueError, match="leave out --reaudit"):
        table({"gccs": {}}, **flags, reaudit=True)


def test_a_stored_name_imports_nothing_and_a_named_row_is_attacked_again():
    rows = {"gccs": {"transform": "mine:invert"}}
    before = table(rows)["gccs"]
    del sys.modules["mine"]
    assert table({"mmc": {}})["gccs"] == before
    for flags in ({"steps": 5}, {"reaudit": True}):
        with pytest.raises(ValueError, match="Name it in --defenses"):
            table({"mmc": {}}, **flags)
    with pytest.raises(ValueError, match="Repeat the table's own options"):
        table({"gccs": {}}, reaudit=True)
    assert "mine" not in sys.modules
    after = table(rows, steps=5)["gccs"]
    assert after["outputs"] == before["outputs"]


@pytest.mark.parametrize(
    ("rows", "flags", "gets_pixels"),
    [
        ({"gccs": {}}, {"model": "mine:Net", "head": "fc"}, True),
        ({"gccs": {}}, {"model": "mine:Net", "head": "fc", "normalization": "data"}, False),
        ({"gccs": {"model": "mine:Net", "head": "fc"}}, {}, True),
        ({"gccs": {"model": "mine:Net", "head": "fc"}}, {"normalization": "data"}, False),
    ],
)
def test_a_factory_gets_pixels_unless_asked_otherwise(mine, rows, flags, gets_pixels):
    table(rows, epochs=1, **flags)
    assert (min(mine.RANGES) >= 0 and max(mine.RANGES) <= 1) == gets_pixels


GRID = {"setting": "repeats", "grid": [1, 2, 3, 4]}


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ({"mine:loss": {"grid": [1, 2, 3, 4]}}, TUNED, 'setting = "repeats"'),
        ({"mine:loss": {"setting": "power"}}, TUNED, "grid = "),
        ({"mine:loss": GRID | {"repeats": 2}}, TUNED, "both given and tuned"),
        ({"mine:loss": GRID | {"grid": [1, 2]}}, TUNED, "4 different values"),
        ({"mine:loss": {"powr": 2}}, {}, "power"),
        ({"mine:loss": {"power": object()}}, {}, "are recorded"),
        ({"mine:plain": {"power": 2}}, {}, "takes no keywords"),
        ({"mine:invert": {}}, {}, "from .model, x, y. to a loss"),
        ({"mine:loss=2": {}}, {}, "--config"),
        ({"mine:loss": GRID}, {}, "no effect, since --tuning is never"),
        ({"mine:loss": GRID}, TUNED | {"tune": "decay"}, "lacks the stage setting"),
        ({"cross-entropy": {"grid": [1, 2, 3, 4]}}, TUNED, "no setting left"),
        ({"gccs": {}}, {"decay_factors": "1,2"}, "--decay-factors would have no effect"),
        ({"gccs": {}}, {"curve_eps": "0.1"}, "--curve-eps would have no effect"),
        ({"gccs": {}}, {"curve_eps": "8", "curve_images": 5}, "--curve-eps 8 covers"),
        ({"gccs": {}}, {"pixel_budget": 0.1}, "--pixel-budget would have no effect"),
        ({"gccs": {}}, {"model": "mine:Net"}, "Pass --head NAME. Candidates: 'hidden', 'fc'"),
        ({"gccs": {}}, {"head": "fc"}, "no Linear or Conv2d layer named 'fc'. Pass --head"),
        ({"gccs": {"model": "mine:Net", "transform": "mine:Gain"}}, {}, "head = .*: 'hidden'"),
        ({"gccs": {"head": "fc"}}, {}, "pass --head"),
        ({"gccs:fine-tuned": {"model": "small"}}, {}, "network of cross-entropy"),
        ({"gccs": {"transform": "mine:crop"}}, {}, "of the shape that it is given"),
        ({"gccs": {"transform": "mine:cut"}}, {}, "pass --attacks="),
        ({"gccs": {"transform": "mine:absent"}}, {}, "Cannot import"),
    ],
)
def test_mistakes_stop_it_before_any_training(rows, flags, message):
    with pytest.raises(ValueError, match=message):
        table(rows, **flags)
    assert not list(Path().glob("out/**/*.safetensors"))


def test_the_advice_on_a_cut_gradient_can_be_followed():
    run = table({"gccs": {"transform": "mine:cut"}}, attacks="", steps=None, attack_images=4)[
        "gccs"
    ]
    assert "worst_case" in run["outcomes"]


def test_train_takes_a_transform_and_harden_refuses_one(mine, capsys):
    Path("run.toml").write_text('[gccs]\ntransform = "mine:invert"\n')
    assert main(["train", "--config=run.toml", "--epochs=1", "--out=model"]) == 0
    gccs_bench.load("model", transform=mine.invert)
    assert main(["audit", "model", "--dataset=digits"]) == 2
    assert "module:function" in capsys.readouterr().err
    assert main(["train", "--epochs=4", "--out=plain"]) == 0
    command = "harden plain --dataset=digits --defense=gccs --config=run.toml --out=hard"
    assert main(command.split()) == 2
    assert "no effect in gccs harden" in capsys.readouterr().err


def test_the_first_images_are_attacked_with_no_outcome_of_the_others(digits):
    table({"gccs": {}})
    run = table({"gccs": {}}, sample="first")["gccs"]
    assert run["outcomes"] == table({"gccs": {}}, sample="first", out="new")["gccs"]["outcomes"]
    x, y = digits.test.tensors()
    assert results_in("out")["labels"] == y.tolist()
    assert bits(run["outcomes"]["clean"]).tolist() == (load(run)(x).argmax(dim=1) == y).tolist()
    command = f"audit out/{run['checkpoint']} --dataset=digits --eps=0.1 --effort=quick"
    assert main([*command.split(), "--sample=first", "--attack-images=9", "--out=audit"]) == 0
    assert gccs_bench.load_audit("audit")[0].labels.tolist() == y[:9].tolist()


def test_other_budgets_for_the_curves_train_nothing(monkeypatch):
    table({"mine:loss": {}}, curve_images=10)
    monkeypatch.delattr(Trainer, "fit")
    run = table({"mine:loss": {}}, curve_images=20, curve_eps="0.3,0.02,0.1")["mine:loss"]
    for name, curve in run["curves"].items():
        assert [eps for eps, _ in curve] == [0, 0.02, 0.1, 0.3]
        assert curve[2][1] == run["outcomes"][name]["correct"] / 20


def test_an_interrupted_table_resumes_through_its_transform(mine, monkeypatch):
    rows = {"cross-entropy": {"transform": "mine:Gain"}, "gccs:fine-tuned": {}}
    flags = TUNED | {"tune": "decay", "decay_factors": 1}
    unbroken, forward = table(rows, **flags, out="unbroken"), mine.Gain.forward
    for calls in (50, 120):  # In a trial, and then in a run.
        left = iter(range(calls))

        def interrupted(self, x, left=left):
            if self.training and next(left, None) is None:
                raise KeyboardInterrupt
            return forward(self, x)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(mine.Gain, "forward", interrupted)
            table(rows, **flags)
    assert table(rows, **flags) == unbroken


def test_a_function_hands_a_transformed_library_network_to_another_table():
    own = {"model": "test_resnet", "transform": "mine:invert"}
    run = table({"gccs": own}, epochs=1)["gccs"]
    call = f"gccs_bench.load('out/{run['checkpoint']}', transform=mine.invert)"
    Path("saved.py").write_text(f"import gccs_bench, mine\ndef model():\n    return {call}\n")
    untrained = {"defenses": "none", "epochs": None, "learning_rate": None}
    given = table({}, **untrained, checkpoint="saved:model", out="other")["saved:model"]
    assert given["outcomes"]["clean"] == run["outcomes"]["clean"]
