"""The guides' own commands and code, on a small folder."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

import gccs_adapters
import gccs_bench
from gccs_bench.cli import main
from support import ROOT, accuracy, csv_in, save_images

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@pytest.fixture(autouse=True)
def photos(in_tmp, quick_audit):
    y = torch.arange(60) % 2
    x = 0.4 * torch.rand(60, 3, 32, 32) + 0.5 * torch.eye(3)[y, :, None, None]
    save_images("photos", x, y, ["cat", "dog"])


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("gccs ")]


@pytest.mark.slow
def test_the_tutorial(capsys):
    """With a tiny network that is not pretrained, so that nothing downloads."""
    Path("photos.toml").write_text(blocks("docs/tutorial.md", "toml")[0].replace("true", "false"))
    smaller = ["--model=test_resnet", "--image-size=32", "--epochs=6", "--batch-size=12"]
    shorter = ["--curve-images=0", "--tune=rate", "--trial-length=0.1", "--seeds=1"]
    shorter += ["--effort=quick", "--train-attack-steps=1", "--steps=2", "--jsma-images=1"]
    shorter += ["--tune-for-clean"]
    added = {"train": smaller, "audit": ["--effort=quick"], "table": smaller + shorter}
    for command in commands("docs/tutorial.md"):
        assert main([word for word in command if word != "--pretrained"] + added[command[0]]) == 0
    assert Path("audit/audit.html").exists() and Path("final/report.html").exists()
    assert [row["row"] for row in csv_in("final")] == ["cross-entropy", "gccs", "pgd-at"]
    capsys.readouterr()
    exec(blocks("docs/tutorial.md", "python")[0], {})
    assert capsys.readouterr().out in ("cat\n", "dog\n")


def test_the_config_for_few_images():
    shorter = "--epochs=1 --seeds=1 --tune=decay --decay-factors=8 --trial-repeats=1 --steps=1"
    shorter += " --image-size=8 --effort=quick --out=few"
    (command,) = [words for words in commands("docs/regimes.md") if "photos/" in words]
    command = [str(ROOT / word) if word.endswith(".toml") else word for word in command]
    assert main(command + shorter.split()) == 0
    assert [row["row"] for row in csv_in("few")][-2:] == ["mmc+pgd-at", "gccs+pgd-at"]


@pytest.mark.slow
def test_auditing_a_resnet_that_plain_pytorch_trained(capsys):
    steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    loader = DataLoader(datasets.ImageFolder("photos", steps), 30, shuffle=True)
    model = models.resnet18(num_classes=2)
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in [*loader] * 4:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    torch.save(model.eval().state_dict(), "weights.pth")
    x, y = map(torch.cat, zip(*loader, strict=True))

    audit, gate = commands("docs/your-model.md")
    assert main([*audit, "--eps=0"]) == 0
    assert f"clean       {accuracy(model, x, y):.1%}" in capsys.readouterr().out
    status = main([*gate, "--attack-images=2", "--effort=quick"])
    assert status == ("failed:" in capsys.readouterr().err)

    names = {"model": model, "loader": [(x[:2], y[:2])], "mean": MEAN, "std": STD}
    exec(blocks("docs/your-model.md", "python")[0], names)
    assert names["report"].clean == accuracy(model, x[:2], y[:2])


@pytest.mark.slow
def test_more_questions_for_the_audit(quick_audit):
    for seed, name in enumerate(("model", "other")):
        flags = ["--dataset=photos", "--image-size=8", "--epochs=20", f"--seed={seed}"]
        assert main(["train", *flags, f"--out={name}.safetensors"]) == 0
    for command in commands("docs/audit-questions.md"):
        assert main(command) == 0
    x, y = torch.rand(4, 3, 8, 8), torch.arange(4) % 2
    names = {"gccs_bench": gccs_bench, "gccs_adapters": gccs_adapters, "x": x, "y": y}
    names["model"] = gccs_bench.load("model.safetensors")
    for block in blocks("docs/audit-questions.md", "python"):
        exec(block, names)
    assert abs(names["examples"] - x.numpy()).max() <= 2 / 255 + 1e-6
