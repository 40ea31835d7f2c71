import json
import re
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import gccs_bench
from gccs_bench.cli import main
from gccs_bench.hardening import recipe as recipe_module
from processes import python, two_ranks
from support import ROOT, accuracy, save_images

NETWORKS = """
import torch
from torch import nn

def plain():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 96), nn.ReLU(), nn.Linear(96, 10))

def trained():
    network = plain()
    network.load_state_dict(torch.load("weights.pth"))
    return network

def awkward():
    return nn.Sequential(trained(), nn.Softmax(1)).half().requires_grad_(False)

class Rounding(nn.Module):
    def forward(self, x):
        return x.detach().round()

class FrozenStatistics(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self

def pruned():
    from torch.nn.utils import prune

    front = [nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1)]
    nn.init.constant_(front[0].weight, 3), nn.init.constant_(front[0].bias, 2)
    front[1].running_mean.fill_(2), front[1].running_var.fill_(9)
    network = FrozenStatistics(*front, trained())
    prune.l1_unstructured(network[2][1], "weight", 0.1)
    return network

def cut_off():
    return nn.Sequential(Rounding(), trained())
"""
SHORT = ["--eps=0.1", "--epochs=10", "--learning-rate=0.01", "--effort=quick", "--out=hard"]
COMMAND = ["harden", "weights.pth", "--model=networks:plain", "--mean=0.3", "--std=0.4", *SHORT]
COMMAND.append("--dataset=digits")


@pytest.fixture(scope="module")
def original(digits):
    torch.manual_seed(0)
    exec(NETWORKS, names := {})
    network, (x, y) = names["plain"](), digits.train.tensors()
    optimizer = torch.optim.Adam(network.parameters(), 0.01)
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network((x - 0.3) / 0.4), y).backward()
        optimizer.step()
    return network


@pytest.fixture(autouse=True)
def files(in_tmp, original):
    Path("networks.py").write_text(NETWORKS)
    torch.save(original.state_dict(), "weights.pth")
    yield
    sys.modules.pop("networks", None)


def record(folder="hard"):
    return json.loads(Path(folder, "hardening.json").read_text())


def weights(folder="hard"):
    return safetensors.torch.load_file(f"{folder}/weights.safetensors")


def test_the_users_own_code_loads_a_more_robust_model(digits, original, capsys):
    before = Path("weights.pth").read_bytes()
    assert main([*COMMAND, "--attack-images=450"]) == 0
    assert Path("weights.pth").read_bytes() == before and not Path("hard/work").exists()
    network = sys.modules["networks"].plain()
    network.load_state_dict(weights())
    rows = gccs_bench.load_audit("hard/after")[0].provenance.sources
    x, y = (
        part[torch.isin(digits.test.positions, torch.tensor(rows))]
        for part in digits.test.tensors()
    )
    found = record()["test"]
    assert len(x) + record()["validation"]["images"] == 450
    for name, model in (("before", original), ("after", network)):
        report = gccs_bench.audit(model, x, y, eps=0.1, normalize=(0.3, 0.4), effort="quick")
        assert found["clean"][name] == pytest.approx(report.clean)
        assert found["worst_case"][name] == pytest.approx(report.robust, abs=0.01)
        assert gccs_bench.load_audit(f"hard/{name}")[0].robust == found["worst_case"][name]
    assert found["worst_case"]["change"]["interval"][0] > 0.15
    assert f"{found['worst_case']['after']:.1%}" in capsys.readouterr().out
    assert len(Path("hard/history.csv").read_text().splitlines()) == 11
    stored = json.loads((ROOT / "tests/data/hardening-4.json").read_text())
    assert record().keys() == stored.keys() and record()["format_version"] == 4
    assert record()["validation"]["chosen"].keys() == stored["validation"]["chosen"].keys()


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_the_folder_of_an_earlier_release_is_recognised_and_kept(version):
    """The command never parses hardening.json, but it knows its own folders by that file."""
    stored = (ROOT / f"tests/data/hardening-{version}.json").read_bytes()
    Path("hard").mkdir()
    Path("hard/hardening.json").write_bytes(stored)
    Path("hard/report.html").write_text("earlier")
    assert main([*COMMAND, "--epochs=2", "--max-clean-drop=1", "--attack-images=5"]) == 0
    assert Path("hard/earlier/1/hardening.json").read_bytes() == stored
    assert Path("hard/earlier/1/report.html").read_text() == "earlier"


def test_no_file_of_the_users_is_lost_and_no_absolute_path_is_written(digits, in_tmp):
    mine = ["checkpoint.safetensors", ".delivery/a.txt", "work/hardening/a.txt", "after/a.txt"]
    for name in mine:
        Path("hard", name).parent.mkdir(parents=True, exist_ok=True)
        Path("hard", name).write_text(f"my {name}")
    save_images("data/train", *digits.train[:300].tensors())
    save_images("data/test", *digits.test[:150].tensors())
    save_images("new", *digits.test[150:300].tensors())
    places = {"dataset": "data", "validation-set": "new", "out": "hard"}
    flags = [f"--{flag}={in_tmp / name}" for flag, name in places.items()]
    flags += ["--overwrite", "--max-clean-drop=1", "--attack-images=5"]
    assert main(["harden", str(in_tmp / "weights.pth"), *COMMAND[2:], *flags]) == 0
    contents = {path: path.read_bytes() for path in Path("hard").rglob("*") if path.is_file()}
    assert {f"my {name}".encode() for name in mine} <= set(contents.values())
    assert [path for path, content in contents.items() if bytes(in_tmp) in content] == []


def test_few_validation_images_open_the_report_with_the_uncertainty(capsys):
    assert main([*COMMAND, "--hold-out=30", "--eps=0.2", "--attack-images=20"]) == 0
    printed, found = capsys.readouterr(), record()
    original, chosen = (found["validation"][name] for name in ("original", "chosen"))
    assert printed.out.startswith("The 30 validation images are too few to tell")
    assert f"as much as {100 * chosen['drop_interval'][1]:.1f} points" in found["uncertainty"]
    page = Path("hard/report.html").read_text()
    assert page.index("too few to tell") < page.index('class="headline"')
    log = " ".join(printed.err.split())
    started = log.index(f"the original model has {original['clean']:.1%} clean")
    required = log.index(f"The limit requires {original['clean'] - 0.03:.1%} clean")
    assert started < required < log.index("Training on") < log.index("Passed over: ")


def test_a_diverged_training_says_so(capsys):
    assert main([*COMMAND, "--optimizer=sgd", "--learning-rate=1e6", "--attack-images=5"]) == 1
    assert "not finite" in capsys.readouterr().err
    assert "not finite" in Path("hard/report.html").read_text()


def test_too_much_loss_writes_the_trade_off_and_no_weights(capsys):
    command = [*COMMAND, "--epochs=5", "--defense=pgd-at", "--train-attack-steps=3"]
    assert main([*command, "--eps=0.2", "--max-clean-drop=0", "--weight-decay=8"]) == 1
    printed = capsys.readouterr()
    assert "trade-off" in printed.out and "nothing within 0 points" in printed.err
    assert not Path("hard/weights.safetensors").exists() and Path("hard/report.html").exists()
    *over, last = record()["validation"]["candidates"]
    assert max(one["clean"] for one in over) < record()["validation"]["floor"] <= last["clean"]
    assert "Passed over: over the limit" in printed.err
    offer = re.search(r"--max-clean-drop ([\d.]+) would allow", printed.out)
    best = max(one["robust"] for one in record()["validation"]["candidates"])
    assert main([*command, "--eps=0.2", f"--max-clean-drop={offer[1]}", "--weight-decay=8"]) == 0
    assert record()["validation"]["chosen"]["robust"] == best
    assert "Training on" in printed.err and "Training on" not in capsys.readouterr().err


def test_test_images_do_not_choose_the_model(digits, original, capsys):
    """The second set is of blends, on which any change to the model breaks the limit."""
    x = digits.test[:200].tensors()[0]
    blends = (255 * (x + x.roll(1, 0) + x.roll(2, 0)) / 3).round() / 255
    save_images("a/test", *digits.test[:200].tensors())
    save_images("b/test", blends, original((blends - 0.3) / 0.4).argmax(dim=1))
    save_images("unseen", *digits.test[200:].tensors())
    flags = ["--validation-set=unseen", "--max-clean-drop=0.08", "--attack-images=20"]
    for name in "ab":
        save_images(f"{name}/train", *digits.train[:400].tensors())
        assert main([*COMMAND, f"--dataset={name}", f"--out=h{name}", *flags]) == 0
        assert ("the clean accuracy fell" in capsys.readouterr().out) == (name == "b")
    torch.testing.assert_close(weights("ha"), weights("hb"), rtol=0, atol=0)


def test_it_resumes_to_the_same_weights(monkeypatch):
    assert main([*COMMAND, "--out=unbroken"]) == 0
    advance, steps = recipe_module.Recipe.advance, []

    def interrupted(recipe, done):
        steps.append(done)
        if len(steps) == 200:
            raise KeyboardInterrupt
        advance(recipe, done)

    monkeypatch.setattr(recipe_module.Recipe, "advance", interrupted)
    assert main(COMMAND) == 130 and main(COMMAND) == 0
    assert steps[199] - 0.1 < steps[201] <= steps[199]  # The trial step lies between them.
    torch.testing.assert_close(weights(), weights("unbroken"), rtol=0, atol=0)
    assert record() == record("unbroken")


def test_a_frozen_half_precision_model_that_ends_in_softmax():
    assert main(["harden", "networks:awkward", *COMMAND[3:]]) == 0
    sys.modules["networks"].awkward().load_state_dict(weights())
    assert {one.dtype for one in weights().values()} == {torch.float16}
    assert record()["test"]["worst_case"]["change"]["difference"] > 0.15


def test_a_pruned_model_keeps_its_mask_and_its_frozen_statistics():
    assert main(["harden", "networks:pruned", *COMMAND[3:]]) == 0
    given = sys.modules["networks"].pruned().state_dict()
    for name in ("1.running_mean", "1.running_var", "2.1.weight_mask"):
        assert torch.equal(weights()[name], given[name])
    assert record()["test"]["worst_case"]["change"]["difference"] > 0.15


def test_a_checkpoint_on_an_unsplit_folder_with_other_class_names(digits):
    names = [f"<b>{letter}" for letter in "jihgfedcba"]
    save_images("photos", *digits.train[:700].tensors(), names)
    assert main(["train", "--dataset=photos", "--epochs=8", "--out=m.safetensors"]) == 0
    flags = [*SHORT, "--epochs=5", "--dataset=photos", "--max-clean-drop=0.1"]
    assert main(["harden", "m.safetensors", *flags]) == 0
    found, model = record()["test"], gccs_bench.load("hard/checkpoint.safetensors")
    torch.testing.assert_close(model.backbone.state_dict(), weights())
    x, y = digits.test.tensors()
    assert accuracy(model, x, 9 - y) > 0.9 and "<b>" not in Path("hard/report.html").read_text()
    for target in (["hard"], ["hard/weights.safetensors", "--model=small"]):
        assert main(["audit", *target, "--dataset=photos", "--eps=0", "--out=audit"]) == 0
        report = gccs_bench.load_audit("audit")[0]
        assert (len(report.labels), report.clean) == (
            found["clean"]["images"],
            found["clean"]["after"],
        )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["harden", "networks:cut_off", *COMMAND[3:]], "no gradient"),
        ([*COMMAND, "--eps=2"], "2/255"),
        ([*COMMAND, "--eps=0"], "above zero"),
        ([*COMMAND, "--norm=l7"], "l7"),
        ([*COMMAND, "--nesterov"], "no effect"),
        ([*COMMAND, "--defense=gccs", "--train-attack-steps=3"], "no effect"),
        ([*COMMAND, "--max-clean-drop=3"], "share"),
        ([*COMMAND, "--out=weights.pth"], "is a file"),
        ([*COMMAND, "--out=mine"], "report.html"),
        ([*COMMAND, "--out=done"], "exists"),
        ([*COMMAND, "--out=.", "--overwrite"], "model was not written"),
        (
            ["harden", "done/weights.safetensors", *COMMAND[2:], "--out=done", "--overwrite"],
            "would",
        ),
    ],
)
def test_bad_input_costs_nothing(original, command, message, capsys):
    for name in ("mine", "done", "model"):
        Path(name).mkdir()
    Path("mine/report.html").write_text("mine")
    safetensors.torch.save_file(original.state_dict(), "done/weights.safetensors")
    files = {path: path.read_bytes() for path in Path().glob("[md]*/*")}
    assert main(command) == 2 and message in capsys.readouterr().err
    assert files == {path: path.read_bytes() for path in Path().glob("[md]*/*")}


@pytest.mark.slow
def test_two_processes_harden_together():
    statuses, printed = two_ranks("gccs_bench", *COMMAND)
    assert statuses == [0, 0], printed
    assert "Wrote" in printed[0] and "Wrote" not in printed[1]
    assert record()["test"]["worst_case"]["change"]["difference"] > 0.15
    script = (
        "import sys, networks, safetensors.torch as s;"
        "networks.plain().load_state_dict(s.load_file('hard/weights.safetensors'));"
        "print([name for name in sys.modules if name.startswith('gccs')])"
    )
    assert python("-c", script) == "[]\n"


@pytest.mark.slow
@pytest.mark.parametrize("has_heads", [False, True])
def test_googlenets_auxiliary_heads_stay_as_the_file_has_them(has_heads):
    from torchvision.models import googlenet

    from gccs_bench.models.files import ModelOptions
    from gccs_bench.models.sources import load_source

    network = googlenet(num_classes=3, aux_logits=has_heads, init_weights=False)
    torch.save(network.state_dict(), "google.pth")
    opened = load_source("google.pth", ModelOptions("googlenet"), (3, 64, 64), 3)
    torch.testing.assert_close(opened.network.state_dict(), network.state_dict())
