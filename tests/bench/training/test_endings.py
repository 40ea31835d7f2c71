"""Which weights a run ends with: their average, or the most robust epoch's."""

import pytest
import torch
from torch import nn

import linear
from gccs_bench import audit
from gccs_bench.data.dataset import ImagesInMemory, Split
from gccs_bench.data.feed import correct
from gccs_bench.defenses.defense import Defense
from gccs_bench.options.sections import Schedule, Training
from gccs_bench.training.history import RobustScore, accuracy
from gccs_bench.training.loop import train
from gccs_bench.training.trainer import Trainer
from gccs_plugin.adversarial.norms import Linf


def test_the_average_follows_its_formula_and_leaves_training_alone(digits):
    def run(averaging, score=None):
        torch.manual_seed(0)
        model, states = nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(64, 10)), []

        def loss(model, x, y):
            states.append({key: value.clone() for key, value in model.state_dict().items()})
            return nn.functional.cross_entropy(model(x), y)

        schedule = Schedule(epochs=4, batch_size=20, learning_rate=0.05)
        train(model, loss, digits.train.sample(100), schedule, 0, averaging=averaging, score=score)
        return [*states[1:], model.state_dict()]

    steps, (*averaged_steps, last) = run(0), run(0.25, score=lambda model: 0)
    torch.testing.assert_close(averaged_steps, steps[:-1], rtol=0, atol=0)
    weights = [0.2 * 0.8 ** (20 - max(step, 5)) for step in range(1, 21)]
    for key in ("2.weight", "0.bias"):
        expected = sum(weight * state[key] for weight, state in zip(weights, steps, strict=True))
        torch.testing.assert_close(last[key], expected)
        torch.testing.assert_close(run(0.25)[-1][key], expected)


@pytest.mark.parametrize("score", [None, lambda model: 0])
def test_batch_norm_fits_the_averaged_weights_under_a_strong_decay(digits, score):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.BatchNorm1d(32), nn.Linear(32, 10))
    images = digits.train.sample(200)
    schedule = Schedule(epochs=40, batch_size=200, learning_rate=0.01, weight_decay=20)

    def loss(model, x, y):
        return nn.functional.cross_entropy(model(x), y)

    train(model, loss, images, schedule, 0, averaging=0.5, score=score)
    variance, mean = torch.var_mean(model[:2](images.tensors()[0]), dim=0)
    torch.testing.assert_close((model[2].running_mean, model[2].running_var), (mean, variance))
    assert not model.training and model[2].momentum == 0.1


@pytest.mark.parametrize("scale", [1, 1000])
def test_the_robust_score_is_near_a_linear_models_worst_case(scale):
    model, images = linear.trained(), Split.whole(ImagesInMemory(linear.X), linear.Y)
    exact = audit(model, linear.X, linear.Y, eps=linear.EPS)
    for weight in model.parameters():
        weight.data *= scale
    score = RobustScore(images, linear.EPS, Linf(), balanced=False)(model)
    assert exact.robust - 1e-6 <= score <= exact.robust + 0.1 < exact.clean


def test_the_epoch_is_chosen_by_the_asked_score(digits):
    chosen = {}
    for robust in (False, True):
        setup = Training(epochs=8, batch_size=32, learning_rate=0.02, eps=0.15, train_images=600)
        setup = setup.but(best_epoch=True, best_robust_epoch=robust)
        trainer, history = Trainer(digits, setup, torch.device("cpu")), []
        held = trainer.splits()[1]

        def record(model, _epoch=None, held=held, robust=robust, history=history):
            attacked = RobustScore(held, 0.15, Linf(), balanced=False)
            history.append(
                attacked(model) if robust else float(correct(model, held).double().mean())
            )

        model, outcome = trainer.fit(Defense.parse("cross-entropy"), 0, after_epoch=record)
        record(model)
        assert history[-1] == history[outcome.epoch - 1] == max(history) > min(history)
        chosen[robust] = max(history)
    assert chosen[True] < chosen[False] - 0.3


def test_balanced_accuracy_weighs_classes_evenly():
    right, labels = torch.tensor([True, True, True, False]), torch.tensor([0, 0, 0, 5])
    assert [accuracy(right, labels, balanced=even) for even in (False, True)] == [0.75, 0.5]
