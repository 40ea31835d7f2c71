"""Each page's commands and code, run in order and at a small size."""

import re
import shlex
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import timm
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import gccs_bench
from api_page import PAGE, api_page
from gccs_bench.cli import main
from processes import python, torchrun
from support import ROOT, accuracy, csv_in, save_images

pytestmark = pytest.mark.slow

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]

# A tiny network that is not pretrained, so that nothing downloads.
SMALLER = {
    r"\bresnet18\b": "test_resnet",
    " --pretrained": "",
    "pretrained=True": "pretrained=False",
    r"--image-size \d+": "--image-size 16",
    r"\(64, 64\)": "(16, 16)",
    "attack_images=200": "attack_images=4, tuning='never', epochs=2, curve_images=0, attacks=[]",
    r"\*\*statistics": "epochs=1, **statistics",
    "benchmarks/tables/": f"{ROOT}/benchmarks/tables/",
    "examples/": f"{ROOT}/examples/",
}
FLAGS = {
    "train": "--epochs=15",
    "audit": "",
    "harden": "--epochs=15 --learning-rate=0.003 --eps=0.1 --max-clean-drop=1",
    "table": "--epochs=1 --seeds=1 --tuning=never --attack-images=4 --curve-images=0",
    "report": "",
}
# For a preset or a config that names a large data set.
ON_DIGITS = "--dataset=digits --train-images=40 --hold-out=10 --epochs=1 --precision=fp32"
# The studies measure nothing that their records hold. These flags also spare them the data.
RECORDED = {"training": ["--parts"], "slides_claim": ["--cases"], "separation": ["--picture=p.png"]}


@pytest.fixture(autouse=True)
def photos(in_tmp, quick_audit, digits):
    save_photos("photos", digits.train)


def save_photos(folder, images):
    x, y = images[images.labels < 2][:100].tensors()
    x = torch.nn.functional.interpolate(x, 16) * torch.tensor([1, 0.9, 0.8]).view(3, 1, 1)
    save_images(folder, x, y, ["cat", "dog"])


def blocks(page):
    """A block of `text` shows output."""
    found = re.findall(r"```(\w*)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [(language, code) for language, code in found if language != "text"]


def follow(page):
    names = {}
    for language, code in blocks(page):
        for pattern, replacement in SMALLER.items():
            code = re.sub(pattern, replacement, code)
        if language == "python":
            exec(code, names)
        elif language == "toml":
            Path("page.toml").write_text(code)
            run(["gccs", "table", "--config=page.toml", "--out=configured"])
        else:
            assert language == "sh"
            for line in filter(None, code.replace("\\\n", "").splitlines()):
                run(shlex.split(line, comments=True))
    return names


def run(words):
    match words:
        case ["gccs", command, *flags]:
            flags += FLAGS[command].split()
            if re.search("--preset|benchmarks/tables", " ".join(flags)):
                flags += ON_DIGITS.split()
            assert main([command, *flags]) == 0, words
        case ["torchrun", "--nproc-per-node", "2", *command]:
            torchrun(*command, "--epochs=1")
        case ["python", "-m", study, *flags] if study.startswith("benchmarks.studies."):
            print_study(study.rpartition(".")[2], flags)
        case ["python", "benchmarks/robustness_table.py", *flags]:
            python(str(ROOT / words[1]), *flags, *FLAGS["table"].split())
        case ["make", target]:  # `make test` is what is running now.
            subprocess.run(["make", "--dry-run", "-C", ROOT, target], check=True)
        case _:  # `make install` has done these.
            assert words[0] in ("pip", "source") or words[1:3] == ["-m", "venv"], words


def print_study(name, flags):
    shutil.copytree(ROOT / "benchmarks/results", "records", dirs_exist_ok=True)
    study = import_module(f"studies.{name}")
    if hasattr(study, "__path__"):
        study = import_module(f"studies.{name}.__main__")
    records = f"--out=records/{name.replace('_', '-')}.jsonl"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *flags, records, *RECORDED.get(name, [])])
        study.main()


def train_checkpoint(name, seed=0):
    flags = ["--dataset=photos", "--epochs=10", f"--seed={seed}", f"--out={name}.safetensors"]
    assert main(["train", *flags]) == 0


def train_plain_weights():
    """Returns the accuracy in the model's own pipeline."""
    steps = transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)])
    loader = DataLoader(datasets.ImageFolder("photos", steps), 25, shuffle=True)
    model = timm.create_model("test_resnet", num_classes=2)
    optimizer = torch.optim.Adam(model.parameters())
    for x, y in [*loader] * 12:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    torch.save(model.eval().state_dict(), "weights.pth")
    return accuracy(model, *map(torch.cat, zip(*loader, strict=True)))


def test_every_page_with_code_has_a_test():
    for page in filter(blocks, PAGES):
        assert f'follow("{page}")' in Path(__file__).read_text(), page


def test_the_listed_warnings_are_those_that_the_code_gives():
    code = "".join(path.read_text() for path in ROOT.glob("benchmarks/gccs_bench/**/*.py"))
    table = (ROOT / "docs/audit.md").read_text().partition("## Warnings")[2]
    _, _, *rows = re.findall(r"^\|(.*?)\|", table, re.MULTILINE)
    listed = {kind for row in rows for kind in row.strip().split(", ")}
    assert listed == set(re.findall(r'WarningRecord\(\s*"([^"]+)"', code))


def assert_both_toolkits_attacked(names):
    for name in ("from_art", "from_torchattacks"):
        assert 0 < (torch.as_tensor(names[name]) - names["x"]).abs().max() <= 2 / 255 + 1e-6


def test_the_readme():
    names = follow("README.md")
    assert all(weight.grad is not None for weight in names["model"].parameters())
    assert_both_toolkits_attacked(names)
    assert Path("hardened/weights.safetensors").exists()


def test_the_api_page_has_todays_docstrings():
    assert PAGE.read_text(encoding="utf-8") == api_page(), "Run `make docs`."


def test_dropping_in():
    names = follow("docs/drop-in.md")
    x, model = names["x"], names["model"].eval()
    normalised = transforms.Normalize(*map(names["plain"].pretrained_cfg.get, ("mean", "std")))(x)
    torch.testing.assert_close(names["plain"].eval()(normalised), model(x))
    assert_both_toolkits_attacked(names)


def test_the_tutorial(capsys):
    follow("docs/tutorial.md")
    assert {"cat", "dog"} & set(capsys.readouterr().out.splitlines())
    assert Path("audit/audit.html").exists() and Path("hardened/report.html").exists()
    assert [row["row"] for row in csv_in("table")][:2] == ["cross-entropy", "gccs"]


def test_training():
    names = follow("docs/train.md")
    torch.testing.assert_close(names["probabilities"].sum(dim=1), torch.ones(32))
    assert gccs_bench.load("model.safetensors").class_names == ("cat", "dog")
    assert Path("standard.safetensors").exists()


def test_auditing(capsys):
    train_checkpoint("model")
    train_checkpoint("other", seed=1)
    clean = train_plain_weights()
    names = follow("docs/audit.md")
    assert f"clean accuracy   {clean:.1%}" in capsys.readouterr().out
    assert abs(names["examples"] - names["x"].numpy()).max() <= 2 / 255 + 1e-6


def test_hardening(digits):
    train_plain_weights()
    save_photos("new-photos", digits.test)
    hardened = follow("docs/harden.md")["network"].state_dict()
    assert not torch.equal(hardened["fc.weight"], torch.load("weights.pth")["fc.weight"])


def test_comparing():
    follow("docs/table.md")
    assert [row["row"] for row in csv_in("compared")] == ["cross-entropy", "gccs", "gccs+pgd-at"]


def test_several_processes():
    follow("docs/devices.md")
    assert gccs_bench.load("together.safetensors").num_classes == 2


def test_the_evidence_is_what_the_studies_print(capsys):
    follow("docs/evidence.md")
    for folder in Path("records").glob("*/"):
        assert main(["report", str(folder)]) == 0
    tables = "".join(path.read_text() for path in Path("records").glob("*/table.md"))
    printed = set(re.findall(r"\d+\.\d+", capsys.readouterr().out + tables))
    page = (ROOT / "docs/evidence.md").read_text()
    page = re.sub(r"## The authors' claims.*?\n## ", "", page, flags=re.DOTALL)
    cells = [line.split("|")[2:] for line in page.splitlines() if line.startswith("| ")]
    quoted = set(re.findall(r"\d+\.\d+", str(cells)))
    assert len(quoted) > 50 and not quoted - printed


def test_the_config_for_few_images():
    shorter = "--tuning=always --tune=decay --decay-factors=8 --trial-repeats=1 --image-size=8"
    config = f"--config={ROOT}/examples/few_images.toml"
    flags = [*FLAGS["table"].split(), *shorter.split(), "--dataset=photos", "--out=few"]
    assert main(["table", config, *flags]) == 0
    assert [row["row"] for row in csv_in("few")][-2:] == ["mmc+pgd-at", "gccs+pgd-at"]
