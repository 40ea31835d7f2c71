"""Training under --cuda-graphs, against the same training without."""

import pytest

from device import replayed, simulated
from gccs_bench.defenses.defense import Defense
from gccs_bench.options.sections import Training
from gccs_bench.training.step import Replica
from gccs_bench.training.trainer import Trainer


@pytest.fixture(autouse=True)
def graphs(device, monkeypatch):
    if device.type == simulated.NAME:
        replayed.install(monkeypatch)
    elif device.type != "cuda":
        pytest.skip("Only CUDA has these graphs.")


def trained(digits, device, defense, optimizer, cuda_graphs):
    """Batches of 11 and of 12 images, each plain three times and then replayed three times."""
    setup = Training(epochs=3, batch_size=12, optimizer=optimizer, eps=1e-6, train_attack_steps=1)
    trainer = Trainer(digits, setup, device, Replica(cuda_graphs=cuda_graphs))
    model, outcome = trainer.fit(defense, 0, images=digits.train.sample(46))
    return model.backbone.head.weight.detach().cpu(), [one.loss for one in outcome.history]


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        ("gccs+n-fgsm", "muon"),
        ("pgd-at+awp", "sgd"),
        ("trades+input-gradient", "adamw"),
        ("gccs-robust", "sgd"),
    ],
)
def test_replayed_steps_learn_the_same(digits, device, name, optimizer):
    plain, graphed = (
        trained(digits, device, Defense.parse(name), optimizer, one) for one in (False, True)
    )
    assert graphed[1] == pytest.approx(plain[1], rel=0.02)
    assert (graphed[0] - plain[0]).norm() < 0.02 * plain[0].norm()


def test_a_loss_that_needs_the_host_is_refused(digits, device, toy):
    """On CUDA, a failed capture could spoil the tests that follow."""
    defense = Defense.parse("gccs").configured({"covariance": "full"})
    with pytest.raises(ValueError, match="Leave out --cuda-graphs"):
        trained(digits, device, defense, "sgd", cuda_graphs=True)
