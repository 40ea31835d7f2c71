import copy
import importlib
import json
import os
from types import SimpleNamespace

import platformdirs
import pytest
import torch
from hypothesis import settings

from gccs_bench.auditing.attacks.schedule import EFFORTS
from gccs_bench.cli import main
from gccs_bench.data.loading import load_dataset
from gccs_bench.defenses.defense import Defense
from gccs_bench.options.sections import Training
from gccs_bench.tables.report import figures
from gccs_bench.training import history
from gccs_bench.training.trainer import Trainer
from support import shorten_search

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
# These tensors are tiny, and threads that wait on a busy machine cost more than they save.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # For the processes that start from this one.


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    # ART writes ~/.art/config.json on its first import, and workers that race to do so can crash.
    importlib.import_module("art")


@pytest.fixture(autouse=True)
def unwrapped(monkeypatch):
    """pytest-xdist sets a width, to which progress lines would wrap."""
    monkeypatch.delenv("COLUMNS", raising=False)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def figures_only_where_marked(request, monkeypatch):
    """Drawing them takes longer than all the rest of a small table."""
    if not request.node.get_closest_marker("figures"):
        monkeypatch.setattr(figures, "draw", lambda _: {})
        monkeypatch.setattr(history, "history_figure", lambda _: b"no figure")


@pytest.fixture(autouse=True)
def own_cache(request, monkeypatch):
    """An audit without --out keeps its work there."""
    monkeypatch.setattr(
        platformdirs, "user_cache_path", lambda _: request.getfixturevalue("tmp_path") / "cache"
    )


@pytest.fixture
def short_search(monkeypatch):
    shorten_search(monkeypatch)


@pytest.fixture
def quick_audit(short_search, monkeypatch):
    """Likewise, where a stored folder or a guide's own code leaves the effort at its default."""
    monkeypatch.setitem(EFFORTS, "standard", EFFORTS["quick"])


@pytest.fixture
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="session")
def digits():
    return load_dataset("digits")


@pytest.fixture(scope="session")
def images(digits):
    return digits.test.sample(100).tensors()


@pytest.fixture(scope="session")
def trained(digits):
    """A function from a defense's name to a fresh copy of a model trained with it on digits."""
    setup = Training(epochs=12, batch_size=64, eps=0.1, train_attack_steps=3)
    trainer, models = Trainer(digits, setup, torch.device("cpu")), {}

    def model_for(name):
        if name not in models:
            models[name] = trainer.fit(Defense.parse(name), seed=0)[0]
        return copy.deepcopy(models[name])

    return model_for


@pytest.fixture
def gccs_audit(in_tmp, capsys):
    """Run `gccs audit` for its status, all that it printed, and its first report if it has one."""

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main(["audit", "--out=audit", "--eps=0.1", *map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        file, printed = in_tmp / "audit/audit.json", "".join(capsys.readouterr())
        report = json.loads(file.read_text())["reports"][0] if status < 2 else None
        return SimpleNamespace(status=status, text=printed, report=report)

    return run
