"""The adapters in the hands of the toolkits' own attacks and trainers."""

import copy

import numpy as np
import pytest
import timm
import torch
import torchattacks
from art.attacks import evasion
from art.defences import preprocessor
from art.defences import trainer as trainers
from art.defences.trainer import AdversarialTrainerMadryPGD, AdversarialTrainerTRADESPyTorch
from art.estimators.classification import PyTorchClassifier
from torch import nn

from gccs_adapters import to_art, to_torchattacks
from gccs_plugin import wrap
from support import accuracy, everything_about, tiny_network

SHAPE = (1, 8, 8)


def trainable():
    model = wrap(tiny_network(), 10)
    return model, to_art(model, SHAPE, optimizer=torch.optim.AdamW(model.parameters(), 0.01))


def test_fit_takes_the_step_of_the_gccs_loss(images):
    model = wrap(tiny_network(), 10)
    model.backbone[1].eval()
    by_hand = copy.deepcopy(model)
    by_hand.criterion()(by_hand(images[0]), images[1]).backward()
    torch.optim.SGD(by_hand.parameters(), 0.1).step()
    estimator = to_art(model, SHAPE, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    estimator.fit(images[0].numpy(), images[1].numpy(), batch_size=100, nb_epochs=1)
    torch.testing.assert_close(model.state_dict(), by_hand.state_dict())


@pytest.mark.parametrize("method", ["madry", "trades"])
def test_adversarial_trainers(digits, images, method):
    np.random.seed(0)
    model, estimator = trainable()
    settings = {"eps": 0.05, "eps_step": 0.03, "max_iter": 2}
    trainer = AdversarialTrainerMadryPGD(estimator, **settings)
    if method == "trades":
        pgd = evasion.ProjectedGradientDescent(estimator, verbose=False, **settings)
        trainer = AdversarialTrainerTRADESPyTorch(estimator, pgd, beta=1.0)
    x, y = digits.train.tensors()
    trainer.fit(x.numpy(), np.eye(10, dtype=np.float32)[y], nb_epochs=4, batch_size=64)
    assert accuracy(model.eval(), *images) > 0.8
    # Only the GCCS loss holds the rivals' outputs near zero.
    assert model.head.distances(model(images[0])).amin(dim=1).median() < 5


def art_trainer(name, build):
    """One of ART's trainers, on estimators from `build`."""
    estimator = build()
    pgd = evasion.ProjectedGradientDescent(
        estimator, eps=0.05, eps_step=0.03, max_iter=2, verbose=False
    )
    if name == "oaat":
        settings = {
            **dict.fromkeys(["epsilon", "mixup_epsilon"], 0.05),
            **dict.fromkeys(["beta", "beta_final"], 1.0),
            **dict.fromkeys(["lpips_weight", "i_lpips_weight", "mixup_alpha"], 0.1),
            **dict.fromkeys(["awp_warmup", "oaat_warmup", "swa_save_epoch", "weight_decay"], 0),
            **{"norm": np.inf, "max_iter": 2, "alpha": 0.8, "awp_gamma": 0.005},
            **{"lr": 0.01, "lr_schedule": "linear", "momentum": 0.9, "models_path": "."},
            **{"list_swa_epoch": [0], "list_swa_tau": [0.9], "load_swa_model_tau": 0.9},
            "layer_names_activation": [0],
            "i_epsilon": 0.01,
            "alternate_iter_eps": 0.03,  # Above this, the last epoch adds the perceptual term.
        }
        return trainers.AdversarialTrainerOAATPyTorch(
            estimator, build(), build(), [build()], pgd, settings
        )
    if name.startswith("awp"):
        mode = name.removeprefix("awp-")
        return trainers.AdversarialTrainerAWPPyTorch(estimator, build(), pgd, mode, 0.005, 1.0, 0)
    if name == "instahide":
        return trainers.DPInstaHideTrainer(estimator, preprocessor.Mixup(10))
    if name == "fbf":
        return trainers.AdversarialTrainerFBFPyTorch(estimator, eps=0.05)
    if name == "trades":
        return AdversarialTrainerTRADESPyTorch(estimator, pgd, beta=1.0)
    return trainers.AdversarialTrainer(estimator, pgd)


@pytest.mark.usefixtures("in_tmp")
@pytest.mark.parametrize("by_hand", [False, True], ids=["to_art", "by hand"])
@pytest.mark.parametrize(
    "name", ["plain", "fbf", "trades", "awp-PGD", "awp-TRADES", "oaat", "instahide"]
)
def test_every_trainer_lowers_the_gccs_loss(images, name, by_hand):
    if by_hand and name == "instahide":
        pytest.skip("It passes float64 images, on which ART's own estimator fails with any loss.")
    np.random.seed(0)
    (x, y), models = images, []

    def build():
        models.append(model := wrap(tiny_network(), 10, normalize=(0.3, 0.4)))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        if by_hand:
            loss = model.criterion()
            return PyTorchClassifier(model, loss, SHAPE, 10, optimizer, clip_values=(0, 1))
        return to_art(model, SHAPE, optimizer=optimizer)

    trainer = art_trainer(name, build)
    model = models[0]
    before = model.criterion()(model(x), y)
    trainer.fit(x.numpy(), np.eye(10, dtype=np.float32)[y], nb_epochs=3, batch_size=20)
    assert model.criterion()(model(x), y) < 0.97 * before


def test_attack_losses_are_per_sample(trained, images):
    model, (x, y) = trained("gccs"), images
    estimator = to_art(model, SHAPE, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    expected = nn.functional.cross_entropy(model(x.clone()), y, reduction="none").detach()
    assert estimator.compute_loss(x.numpy(), y.numpy()) == pytest.approx(expected.numpy(), abs=1e-5)
    together, alone = (estimator.loss_gradient(x[:n].numpy(), y[:n].numpy()) for n in (100, 1))
    assert together[:1] == pytest.approx(alone, abs=1e-5)
    assert np.abs(alone).max() > 1e-3


@pytest.mark.parametrize(
    "make",
    [
        lambda e: evasion.AutoProjectedGradientDescent(
            e, eps=0.2, eps_step=0.1, max_iter=10, nb_random_init=1, verbose=False
        ),
        lambda e: evasion.SquareAttack(e, eps=0.3, max_iter=100, verbose=False),
    ],
    ids=["apgd", "square"],
)
def test_art_attacks(trained, images, make):
    model, (x, y) = trained("gccs").train(), (part[:20] for part in images)
    before = everything_about(model)
    estimator = to_art(model, SHAPE)
    assert isinstance(estimator, PyTorchClassifier)
    found = torch.from_numpy(make(estimator).generate(x.numpy(), y.numpy()))
    assert all(everything_about(model)[key] == before[key] for key in ("state", "modes", "grads"))
    assert accuracy(model.eval(), found, y) < 0.5


def test_a_sequentials_own_forward_is_used(images):
    class Negated(nn.Sequential):
        def forward(self, x):
            return -super().forward(x)

    model = Negated(*tiny_network()).eval()
    predicted = to_art(model, SHAPE).predict(images[0].double().numpy())
    assert predicted == pytest.approx(model(images[0]).detach().numpy(), abs=1e-5)


def test_clone_for_refitting_with_adamw(images):
    model, estimator = trainable()
    before, clone = everything_about(model)["state"], estimator.clone_for_refitting()
    clone.fit(images[0].numpy(), images[1].numpy(), nb_epochs=30)
    assert (clone.predict(images[0].numpy()).argmax(axis=1) == images[1].numpy()).mean() > 0.8
    assert everything_about(model)["state"] == before


def test_the_estimators_layers_are_the_networks(images):
    network, x = tiny_network().eval(), images[0]
    found = to_art(wrap(network, 10), SHAPE).get_activations(x.numpy(), 2)
    assert found == pytest.approx(network[:3](x).detach().numpy(), abs=1e-5)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_timms_gradient_checkpointing_changes_no_attack(name):
    model = wrap(timm.create_model(name, num_classes=3), 3).train()
    x, y = torch.rand(2, 3, 160, 160), torch.arange(2)
    expected = torchattacks.FGSM(to_torchattacks(model))(x, y)
    model.set_grad_checkpointing()
    before = everything_about(model)
    assert torch.equal(torchattacks.FGSM(to_torchattacks(model))(x, y), expected)
    assert everything_about(model) == before


def test_a_wrong_input_shape_is_named():
    with pytest.raises(ValueError, match="input_shape"):
        to_art(tiny_network(), (8, 8, 1))


@pytest.mark.parametrize(
    ("name", "eps"), [("PGD", 0.2), ("APGD", 0.2), ("PGDL2", 1.5), ("FAB", 0.2)]
)
def test_torchattacks_attacks(trained, images, name, eps):
    model, (x, y) = trained("gccs").train(), (part[:20] for part in images)
    model.backbone.features[2].eval()
    before = everything_about(model)
    steps = {"alpha": eps / 4} if name == "PGD" else {}  # Its default step cannot reach this eps.
    found = getattr(torchattacks, name)(to_torchattacks(model), eps=eps, **steps)(x, y)
    assert all(everything_about(model)[key] == before[key] for key in ("state", "modes", "grads"))
    assert accuracy(model.eval(), found, y) < 0.5
