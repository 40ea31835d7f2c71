"""Training says what went wrong, and draws the same on any device."""

from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from gccs_bench.cli import main
from gccs_bench.options.sections import Schedule
from gccs_bench.training.loop import train
from support import tiny_network

NETWORKS = """
import torch
from torch import nn

class Squashed(nn.Sequential):
    def forward(self, x):
        return super().forward(x).mul(1000).tanh()

def squashed(num_classes):
    norm = nn.BatchNorm1d(64)
    nn.init.uniform_(norm.weight)  # As if it had been trained.
    return Squashed(nn.Flatten(), norm, nn.Linear(64, num_classes))

class Greedy(nn.Sequential):
    def forward(self, x):
        if self.training and len(x) > 2:
            torch.empty(2**60, dtype=torch.uint8)
        return super().forward(x)

def greedy(num_classes):
    return Greedy(nn.Flatten(), nn.Linear(64, num_classes))
"""


def trained_with(factory, *flags):
    Path("failing_networks.py").write_text(NETWORKS)
    model = f"--model=failing_networks:{factory}"
    return main(["train", model, "--epochs=1", "--out=model.safetensors", *flags])


def test_a_lack_of_memory_names_the_batch_size(in_tmp, capsys):
    assert trained_with("greedy") == 2
    assert "Lower --batch-size" in capsys.readouterr().err


def test_a_head_that_cannot_be_solved_is_not_said_to_be(in_tmp, capsys):
    assert trained_with("squashed", "--head=2", "--solved-head") == 2
    assert "--no-solved-head" in capsys.readouterr().err
    assert trained_with("squashed", "--head=2") == 0
    assert "ridge" not in capsys.readouterr().err


def test_draws_on_the_host_leave_the_augmentation_alone(digits):
    """On a GPU, dropout and the adversary draw elsewhere."""

    def batches(draws):
        seen = []

        def loss(model, x, y):
            seen.append(x.clone())
            torch.rand(draws)
            return cross_entropy(model(x), y)

        schedule = Schedule(epochs=1, batch_size=4, augmentation="crop-flip")
        train(tiny_network(), loss, digits.train[:12], schedule, 0)
        return torch.cat(seen)

    assert torch.equal(batches(0), batches(5))
