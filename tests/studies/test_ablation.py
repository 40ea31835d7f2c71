import pytest
import torch

from studies.ablation import VARIANTS


@pytest.fixture
def batch():
    y = torch.arange(4).repeat(6)
    return 7 * torch.eye(4)[y] + 0.5 * torch.randn(24, 4), y


def test_the_mean_term_and_the_trace_are_a_squared_distance(batch):
    z, y = batch
    expected = (z - 7 * torch.eye(4)[y]).square().sum(dim=1).mean() / (2 * 7)
    assert VARIANTS["+ trace"](z, y).item() == pytest.approx(expected.item(), rel=1e-5)


def test_the_mean_term_sees_only_each_classs_mean(batch):
    z, y = batch
    means = z.view(6, 4, 4).mean(dim=0)
    expected = (means - 7 * torch.eye(4)).square().sum(dim=1).mean() / (2 * 7)
    assert VARIANTS["mean term"](z, y).item() == pytest.approx(expected.item(), rel=1e-4)
