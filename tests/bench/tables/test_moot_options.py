"""An option that would have no effect is refused, and every other is accepted."""

from pathlib import Path

import pytest

import gccs_bench
from gccs_bench.cli import main
from gccs_bench.options.commands import Experiment
from gccs_bench.options.parsing import read_options
from gccs_bench.options.presets import PRESETS
from gccs_bench.tables.plan import TablePlan, refuse_moot_options
from gccs_bench.workers import Workers
from support import ROOT, results_in, save_images

pytestmark = pytest.mark.usefixtures("in_tmp", "short_search")

QUICK = {"tuning": "never", "attacks": [], "curve_images": 0, "epochs": 1, "train_images": 100}
QUICK |= {"attack_images": 4, "effort": "quick", "test_images": 40, "out": "out"}
UNTUNED = {"tuning": "never"}


def check(**arguments):
    plan = TablePlan.of(read_options(Experiment, {"defenses": "mmc"} | arguments), Workers())
    refuse_moot_options(plan, plan.empty_results(""))


@pytest.mark.parametrize(
    ("option", "without_effect", "with_effect"),
    [
        ({"jsma_images": 5}, {"attacks": "pgd"}, {}),
        ({"pixel_budget": 0.1}, {"attacks": "pgd"}, {}),
        ({"steps": 5}, {"attacks": "tgsm,jsma"}, {"attacks": "pgd"}),
        ({"steps": 5}, {"norm": "l0", "eps": 2}, {}),
        ({"toolkit": "art"}, {"attacks": "torchattacks/FGSM"}, {"attacks": "tgsm"}),
        ({"train_attack_steps": 2}, {"defenses": "gccs-robust"}, {"defenses": "gccs+trades"}),
        (
            {"train_attack_steps": 2},
            {"defenses": "pgd-at", "options": {"pgd-at": {"steps": 3}}},
            {"defenses": "pgd-at"},
        ),
        ({"train_attack_mode": "train"}, {"defenses": "trades"}, {"defenses": "n-fgsm"}),
        ({"fine_tune_epochs": 2}, {}, {"defenses": "mmc:fine-tuned"}),
        ({"gccs_cross_entropy": 1}, {}, {"defenses": "gccs"}),
        ({"gccs_target": "narrow"}, {}, {"defenses": "gccs-robust"}),
        ({"head": "head"}, {"options": {"mmc": {"model": "small"}}}, {}),
        ({"model": "resnet18-small"}, {"options": {"mmc": {"model": "small"}}}, {}),
        ({"learning_rate": 0.1}, {"options": {"mmc": {"learning_rate": 0.2}}}, {}),
        ({"nesterov": False}, {}, {"optimizer": "sgd"}),
        ({"balanced": True}, UNTUNED, UNTUNED | {"best_epoch": True}),
        ({"trial_length": 0.5}, UNTUNED, {}),
        ({"trial_length": 0.5}, {"defenses": "cross-entropy=2"}, {}),
        ({"decay_factors": "1,2"}, {"tune": "rate"}, {}),
        ({"curve_eps": "0.1"}, {"curve_images": 0}, {}),
        ({"data_dir": "photos"}, {}, None),
        ({"resize": "squash"}, {}, None),
    ],
)
def test_an_option_needs_what_it_acts_on(option, without_effect, with_effect):
    (flag,) = (name.replace("_", "-") for name in option)
    with pytest.raises(ValueError, match=f"--{flag} would have no effect"):
        check(**option, **without_effect)
    if with_effect is not None:
        check(**option, **with_effect)


@pytest.mark.parametrize("flag", ["--epochs=3", "--head=head", "--seeds=2", "--trial-repeats=2"])
def test_a_table_of_given_models_takes_no_option_of_training(saved, flag, capsys):
    assert main(["table", *saved, flag]) == 2
    assert f"{flag.partition('=')[0]} would have no effect" in capsys.readouterr().err


def test_a_flag_may_switch_off_a_part_of_a_config_file():
    Path("run.toml").write_text("jsma-images = 5\nfine-tune-epochs = 2")
    check(config="run.toml", attacks="pgd")
    with pytest.raises(ValueError, match="--steps would have no effect"):
        check(config="run.toml", attacks="tgsm", steps=3)
    Path("run.toml").write_text('attacks = "pgd"\njsma-images = 5')
    with pytest.raises(ValueError, match="--jsma-images would have no effect"):
        check(config="run.toml")


@pytest.mark.parametrize("path", sorted(ROOT.glob("[be]*/**/*.toml")), ids=lambda path: path.stem)
def test_the_shipped_configs_have_no_such_option(path, monkeypatch):
    monkeypatch.syspath_prepend(path.parent)
    smaller = {"hold_out": 50} if "hold-out" in path.read_text() else {}
    check(config=path, defenses=None, dataset="digits", train_images=100, **smaller)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_goes_with_any_defense(preset):
    check(preset=preset, dataset="digits", model="small", optimizer="adamw")


def test_a_new_row_may_bring_an_option_that_no_stored_row_used():
    gccs_bench.table(defenses="gccs", **QUICK)
    steps = {"train_attack_steps": 1}
    assert gccs_bench.table(defenses="pgd-at", **QUICK, **steps).reused == {"gccs": [0]}
    assert list(gccs_bench.table(defenses="mmc", **QUICK, **steps).reused) == ["gccs", "pgd-at"]
    with pytest.raises(ValueError, match="train-attack-steps was 1 and is now 2"):
        gccs_bench.table(defenses="mmc", **QUICK, train_attack_steps=2)


def test_a_folder_with_a_presets_name_gets_no_published_figure(digits, monkeypatch):
    save_images("own/mnist", *digits.train[:100].tensors())
    monkeypatch.setitem(PRESETS["mnist-resnet18"].options, "model", "small")
    flags = QUICK | {"preset": "mnist-resnet18", "defenses": "cross-entropy", "train_images": None}
    assert "99.35" not in str(gccs_bench.table(**flags, dataset="own/mnist"))
    assert results_in("out")["protocol"]["dataset"] == "mnist"
    monkeypatch.setitem(PRESETS["mnist-resnet18"].options, "dataset", "digits")
    assert "99.35" in str(gccs_bench.table(**flags, overwrite=True))


def test_overwriting_deletes_no_file_that_the_user_made():
    gccs_bench.table(defenses="gccs", **QUICK)
    mine = ["trials.pdf", "checkpoints/gccs-seed0.safetensors", "work/0123456789ab/notes.txt"]
    for path in (Path("out", name) for name in mine):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    gccs_bench.table(defenses="mmc", overwrite=True, **QUICK)
    assert [Path("out", name).read_text() for name in mine] == ["mine"] * 3
    assert not list(Path("out/checkpoints").glob("gccs*.csv"))
