import csv
import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors import safe_open
from sklearn.datasets import load_sample_images
from torch.nn.functional import interpolate

from gccs_bench.cli import main
from gccs_bench.data.dataset import ImagesInMemory, Split
from gccs_bench.models.networks import build_network
from gccs_bench.options.sections import Schedule
from gccs_bench.training.defaults import (
    fastest_precision,
    fine_tuning_rate,
    fitted_schedule,
    rate_factor,
    safe_augmentation,
    usual_precision,
)
from support import save_images


def split(x, y):
    return Split.whole(ImagesInMemory(x), y)


def patches(count=400):
    """Pieces of two photographs, labelled by the photograph."""
    photos = torch.tensor(np.stack(load_sample_images().images)).permute(0, 3, 1, 2)
    y, corners = torch.arange(count) % 2, torch.randint(390, (count, 2)).tolist()
    pieces = [photos[k, :, i : i + 16, j : j + 16] for k, (i, j) in zip(y, corners, strict=True)]
    return torch.stack(pieces), y


def trained_with(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["gccs_plugin"])["training"]


def test_mirrors_are_used_only_where_they_keep_the_class(digits):
    x, y = digits.train.tensors()
    assert safe_augmentation(split(x, y)) == "none"
    assert safe_augmentation(split(interpolate(x, 24), y)) == "crop"
    x, y = patches()
    assert safe_augmentation(split(x, y)) == "crop-flip"
    ramp = (torch.linspace(0, 200, 16) + 50 * torch.rand(20, 3, 16, 16)).byte()
    labels = torch.cat([y, torch.tensor([2, 3]).repeat_interleave(20)])
    assert safe_augmentation(split(torch.cat([x, ramp, ramp.flip(3)]), labels)) == "crop"


@pytest.mark.parametrize("count", [100, 500, 2000, 60_000])
def test_every_size_gets_hundreds_of_steps(count):
    images = split(torch.zeros(count, 1, 2, 2), torch.arange(count) % 2)
    for network in (None, torch.nn.Linear(4, 2)):
        schedule = Schedule(**fitted_schedule(Schedule(), images, network))
        assert 300 <= schedule.epochs * schedule.steps_per_epoch(count) <= 2500


def test_the_fine_tuning_rate_follows_the_size_of_the_weights():
    network = timm.create_model("test_resnet")
    rate = fine_tuning_rate(network, "adamw")
    for weight in network.parameters():
        weight.data *= 10
    assert fine_tuning_rate(network, "adamw") == pytest.approx(10 * rate)


def test_what_was_chosen_is_printed_and_flags_win(in_tmp, capsys):
    save_images("photos", (found := patches(100))[0] / 255, found[1])
    assert main(["train", "--dataset=photos", "--epochs=8", "--out=a.safetensors"]) == 0
    assert "8 epochs at batch 32" in capsys.readouterr().err
    assert trained_with("a.safetensors")["schedule"]["augmentation"] == "crop-flip"
    flags = ["--epochs=8", "--batch-size=50", "--augmentation=none", "--learning-rate=0.001"]
    assert main(["train", "--dataset=photos", *flags, "--out=b"]) == 0
    chosen = trained_with("b")["schedule"]
    assert [chosen[key] for key in ("batch_size", "augmentation", "learning_rate")] == [
        *(50, "none", 0.001)
    ]


def test_a_factorys_trained_network_starts_from_the_solved_head(in_tmp, trained):
    torch.save(trained("gccs").backbone.features.state_dict(), "features.pth")
    Path("pretrained_net.py").write_text(
        "import torch\nfrom gccs_bench.models.networks import build_network\n"
        "def build():\n"
        "    network = build_network('small', (1, 8, 8), 10)\n"
        "    network.features.load_state_dict(torch.load('features.pth'))\n"
        "    return network"
    )
    command = ["train", "--model=pretrained_net:build", "--epochs=1", "--learning-rate=1e-9"]
    command.append("--seed=3")
    for name, flags in (("solved", []), ("plain", ["--no-solved-head"])):
        assert main([*command, *flags, f"--out={name}"]) == 0
    solved, plain = (history(name)[0]["training_accuracy"] for name in ("solved", "plain"))
    assert float(solved) > 0.97 and float(plain) < 0.5


def history(stem):
    return list(csv.DictReader(Path(f"{stem}.history.csv").read_text().splitlines()))


@pytest.mark.figures
def test_each_epoch_is_recorded_and_plotted(in_tmp, capsys):
    assert main(["train", "--epochs=4", "--best-epoch", "--out=m.safetensors"]) == 0
    rows = history("m")
    assert [row["epoch"] for row in rows] == list("1234") and Image.open("m.history.png").width
    assert float(rows[0]["loss"]) > 2 * float(rows[-1]["loss"])
    assert float(rows[0]["training_accuracy"]) < 0.7 < 0.95 < float(rows[-1]["training_accuracy"])
    assert float(rows[-1]["validation_accuracy"]) > 0.9
    assert "WARNING" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--learning-rate=1e-9", "--epochs=1"], "more --epochs"),
        (["--wrong-labels=0.9", "--train-images=60", "--epochs=60"], "same labels"),
    ],
)
def test_a_run_near_chance_says_what_to_try(in_tmp, capsys, flags, advice):
    assert main(["train", *flags, "--out=m"]) == 0
    printed = capsys.readouterr().out
    assert "WARNING near chance" in printed and advice in printed


def test_a_users_file_is_not_taken_for_a_history(in_tmp, capsys):
    Path("m.history.csv").write_text("mine")
    assert main(["train", "--out=m.safetensors"]) == 2 and "exists" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "published"), [("preact-resnet18", 11_172_170), ("wrn-28-10", 36_479_194)]
)
def test_the_standard_networks_have_their_published_sizes(name, published):
    with torch.device("meta"):
        network = build_network(name, (3, 32, 32), 10)
        assert network(torch.empty(2, 3, 32, 32)).shape == (2, 10)
    assert sum(weight.numel() for weight in network.parameters()) == published


@pytest.mark.slow
def test_the_standard_recipe_runs_small(in_tmp):
    small = ["--dataset=digits", "--train-images=40", "--epochs=1", "--out=m"]
    assert main(["train", "--preset=cifar10-pgd-at", *small]) == 0
    found = trained_with("m")
    assert (found["defense"], found["train_attack_steps"]) == ("pgd-at", 10)
    assert found["best_robust_epoch"] and found["schedule"]["rate_schedule"] == "steps"
    rates = [rate_factor((epoch + 0.5) / 200, "steps") for epoch in (0, 99, 100, 149, 150)]
    assert rates == pytest.approx([1, 1, 0.1, 0.1, 0.01])


def test_a_cpu_keeps_fp32_where_a_network_may_shrink_images_to_one_pixel():
    cpu = torch.device("cpu")
    assert usual_precision((3, 32, 32), cpu, "resnet18") == "fp32"
    assert usual_precision((3, 64, 64), cpu, "resnet18") == fastest_precision(cpu)
    assert usual_precision((3, 32, 32), cpu, "small") == fastest_precision(cpu)


def test_a_users_folder_named_digits_gets_no_built_in_defaults(in_tmp, digits):
    for name in ("digits", "other"):
        save_images(f"data/{name}", *digits.train.sample(100).tensors())
        assert (
            main(["train", f"--dataset=data/{name}", "--defense=pgd-at", f"--out={name}.st"]) == 0
        )
    assert history("digits.st") == history("other.st")
