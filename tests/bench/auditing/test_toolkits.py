"""The audit as an attack inside the real toolkits."""

import numpy as np
import pytest
import torch
import torchattacks
from art.attacks import EvasionAttack
from art.defences.preprocessor import FeatureSqueezing
from art.estimators.classification import PyTorchClassifier
from torch import nn

import linear
import optima
from gccs_adapters import to_art, to_torchattacks
from gccs_bench import as_art_attack, as_torchattack
from linear import EPS, MEAN, STD, X, Y
from support import Then, everything_about


def right(z):
    return torch.as_tensor(z).argmax(dim=1) == Y


def test_it_is_an_attack_of_torchattacks():
    model = linear.trained().train()
    before, attack = everything_about(model), as_torchattack(model, eps=EPS)
    assert isinstance(attack, torchattacks.attack.Attack)
    examples = attack(X, Y)
    assert everything_about(model) == before and "eps=0.1" in repr(attack)
    assert torch.equal(right(model(examples)), linear.survivors())


@pytest.mark.parametrize("prepared", [to_torchattacks, lambda model: model])
def test_it_joins_a_multi_attack(prepared):
    model = prepared(linear.trained())
    weak = torchattacks.FGSM(model, eps=EPS / 4)
    ensemble = torchattacks.MultiAttack([weak, as_torchattack(model, eps=EPS)])
    assert right(model(weak(X, Y))).sum() > linear.survivors().sum()
    assert torch.equal(right(model(ensemble(X, Y))), linear.survivors())


def test_the_toolkit_never_sets_the_models_mode():
    model = Then(linear.trained(), after=lambda z: {"logits": z}).train()
    next(model.children()).eval()
    before, attack = everything_about(model), as_torchattack(model, eps=EPS, effort="quick")
    attack(X, Y)
    accuracy, *_ = attack.save([(X, Y)], verbose=False, return_verbose=True)
    assert everything_about(model) == before and attack.model is model
    assert accuracy == pytest.approx(100 * linear.survivors().double().mean().item())


def test_torchattacks_normalisation():
    model = linear.for_normalised_input()
    attack = as_torchattack(model, eps=EPS)
    attack.set_normalization_used([MEAN], [STD])
    assert torch.equal(right(model(attack((X - MEAN) / STD, Y))), linear.survivors())


def test_both_toolkits_targeted_modes():
    model, targets = linear.trained(), (Y + 1) % 10
    reachable = optima.to_targets(model, X, targets) < 0.25
    attack = as_torchattack(model, eps=0.25)
    attack.set_mode_targeted_by_label(quiet=True)
    in_art = as_art_attack(to_art(model, (1, 8, 8)), eps=0.25, targeted=True)
    for examples in (attack(X, targets), torch.tensor(in_art.generate(X.numpy(), targets.numpy()))):
        assert torch.equal(model(examples).argmax(dim=1) == targets, reachable)
    assert 5 < reachable.sum() < 45


@pytest.mark.parametrize("labels", [Y.numpy(), np.eye(10)[Y]])
def test_it_is_an_evasion_attack(labels):
    classifier = to_art(linear.trained(), (1, 8, 8))
    attack = as_art_attack(classifier, eps=1)
    attack.set_params(eps=EPS)
    assert isinstance(attack, EvasionAttack)
    examples = attack.generate(X.numpy(), labels)
    assert torch.equal(right(classifier.predict(examples)), linear.survivors())


def test_arts_range_layout_preprocessing_and_defences():
    classifier = PyTorchClassifier(
        Then(linear.for_normalised_input(), before=lambda x: x.permute(0, 3, 1, 2).float()),
        nn.CrossEntropyLoss(),
        (8, 8, 1),
        10,
        channels_first=False,
        clip_values=(0, 255),
        preprocessing=(255 * MEAN, 255 * STD),
        preprocessing_defences=FeatureSqueezing((0, 255), bit_depth=12),
    )
    x = 255 * X.permute(0, 2, 3, 1).numpy()
    examples = as_art_attack(classifier, eps=255 * EPS).generate(x, Y.numpy())
    assert np.abs(examples - x).max() == pytest.approx(255 * EPS, abs=1e-3)
    assert torch.equal(right(classifier.predict(examples)), linear.survivors())
