"""Real processes on loopback: training together, a shared folder, and one of them failing."""

import sys
from pathlib import Path

import pytest
import torch

import gccs_bench
from gccs_bench.cli import main
from processes import two_ranks
from support import results_in

pytestmark = pytest.mark.usefixtures("own_code")

# The variable `fault` is in lower case, since one in capitals would count as part of the code.
NETWORK = """
import os, pathlib, signal, time
from torch import nn

class Network(nn.Sequential):
    steps = 0

    def forward(self, x):
        Network.steps += self.training
        if Network.steps == 25 and os.environ.get("RANK") == "1" and "fault" in os.environ:
            exec(os.environ["fault"])
        pathlib.Path(f"steps{os.environ.get('RANK')}").write_text(str(Network.steps))
        return super().forward(x)

def build():
    network = Network(nn.Flatten(), nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
    network.unused = nn.Parameter(network[1].bias.detach().clone())
    return network
"""
# Like an NFS client, it believes that a file is absent until it writes it or opens its folder.
FORGETFUL = """
import os, sys
from pathlib import Path
from gccs_bench.cli import main

absent, stat, scandir, replace, mkdir = set(), os.stat, os.scandir, os.replace, os.mkdir

def cached_stat(path, **options):
    try:
        if str(path) in absent:
            raise FileNotFoundError(2, "Cached", path)
        return stat(path, **options)
    except FileNotFoundError:
        absent.update([str(path)] * str(path).startswith("shared"))
        raise

def fresh_scandir(folder):
    absent.difference_update([one for one in absent if os.path.dirname(one) == str(folder)])
    return scandir(folder)

def own_replace(old, new):
    replace(old, new)
    absent.difference_update([one for one in absent if Path(one).is_relative_to(new)])

os.stat, os.scandir, os.rename, os.replace = cached_stat, fresh_scandir, own_replace, own_replace
os.mkdir = lambda path, *mode: mkdir(path, *mode) or absent.discard(str(path))
sys.exit(main())
"""
IMPATIENT = """
from gccs_bench.cli import main
from gccs_bench import workers

workers._LONGEST_SILENCE = 4
raise SystemExit(main())
"""
SHARED = ["--model=own_network:build", "--train-images=305", "--epochs=4", "--batch-size=31"]
TRAIN = ["train", *SHARED, "--optimizer=sgd", "--learning-rate=0.02", "--augmentation=crop-flip"]
TABLE = ["table", *SHARED, "--learning-rate=0.02", "--attacks=", "--attack-images=20"]
TABLE += ["--curve-images=0", "--effort=quick"]


@pytest.fixture
def own_code(in_tmp):
    Path("own_network.py").write_text(NETWORK)
    Path("impatient.py").write_text(IMPATIENT)
    Path("forgetful.py").write_text(FORGETFUL)
    yield
    sys.modules.pop("own_network", None)


def weights(path):
    return gccs_bench.load(path, backbone=sys.modules["own_network"].build()).state_dict()


def outcomes(folder):
    return {run["row"]: run["outcomes"] for run in results_in(folder)["runs"]}


@pytest.mark.slow
def test_two_hosts_train_resume_and_end_with_one_processs_weights():
    """The batches have 30 or 31 images, so some are split unevenly. It trains two losses."""
    command = [*TRAIN, "--defense=gccs:fine-tuned"]
    kill = "os.kill(os.getpid(), signal.SIGKILL)"
    statuses, errors = two_ranks("gccs_bench", *command, "--out=two", agents=True, fault=kill)
    assert all(statuses) and "run the same command" in errors[0]
    assert list(Path(".two.work").iterdir())
    statuses, errors = two_ranks("gccs_bench", *command, "--out=two", agents=True)
    assert statuses == [0, 0], errors
    assert main([*command, "--out=one"]) == 0
    steps = [int(Path(f"steps{rank}").read_text()) for rank in (None, 1)]
    assert steps[0] - steps[1] == 20  # The two epochs that were finished before the kill.
    torch.testing.assert_close(weights("two"), weights("one"), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_a_hang_in_training_ends_both():
    command = [*TRAIN, "--timeout=8", "--out=two"]
    statuses, errors = two_ranks("gccs_bench", *command, fault="time.sleep(1000)")
    assert statuses == [2, 2] and all("no progress for 8 s" in text for text in errors)
    assert Path("steps1").read_text() == "24"


@pytest.mark.slow
def test_a_table_survives_each_fault_in_turn():
    command = [*TABLE, "--defenses=gccs,mmc,gce,label-smoothing", "--tuning=never", "--seeds=1"]
    for fault, message in [
        ("raise OSError('Disk full')", "process 1 failed (Disk full)"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "process 1 gave no sign of life"),
    ]:
        statuses, errors = two_ranks("impatient", *command, f"--out={message[-4:]}", fault=fault)
        assert statuses[0] == 2 and statuses[1] and message in errors[0], errors
    assert main([*command, "--out=life"]) == main([*command, "--out=unbroken"]) == 0
    assert outcomes("life") == outcomes("unbroken")


@pytest.mark.slow
def test_a_table_on_hosts_that_cache_absence():
    command = [*TABLE, "--defenses=gccs:fine-tuned,mmc,gce", "--tuning=always", "--tune=setting"]
    command.append("--trial-repeats=1")
    statuses, errors = two_ranks("forgetful", *command, "--out=shared")
    assert statuses == [0, 0], errors
    assert len(outcomes("shared")) == 3
    trials = [line for text in errors for line in text.splitlines() if line.startswith("Tuning")]
    assert len(trials) == len(set(trials)) == 4 * 4
