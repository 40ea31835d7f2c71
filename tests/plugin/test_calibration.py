import math

import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gccs_plugin import GCCSClassifier, Simplex, load, save
from support import ROOT, everything_about, tiny_network

MEAN = 7.0
DATA = ROOT / "tests" / "data"


def passthrough(classes=4, mean=MEAN):
    """A model whose outputs are its inputs, so that a test can choose their distribution."""
    return GCCSClassifier(nn.Identity(), Simplex(classes, target_mean=mean))


def gaussians(count, std, classes=4):
    y = torch.randint(classes, (count,))
    spread = torch.as_tensor(std).expand(classes)[y, None]
    return MEAN * nn.functional.one_hot(y, classes) + spread * torch.randn(count, classes), y


def calibrated(data, **options):
    model = passthrough(**options)
    model.calibrate(data)
    return model


def test_gaussian_outputs_get_bayes_posterior():
    model, (z, _) = calibrated(gaussians(20_000, 3.0)), gaussians(2000, 3.0)
    posterior = (z * MEAN / 3.0**2).softmax(dim=1)
    assert (model.predict_proba(z) - posterior).abs().amax(dim=1).mean() < 0.01


def test_outputs_that_are_scaled_probabilities_get_them_back():
    """What a squared distance converges to, and what no temperature can fit."""
    truth = (2 * torch.randn(20_000, 4)).softmax(dim=1)
    model = calibrated((MEAN * truth, torch.multinomial(truth, 1).squeeze(1)))
    assert (model.predict_proba(MEAN * truth) - truth).abs().amax(dim=1).mean() < 0.01


def test_the_likeliest_class_is_the_nearest_centre():
    model, z = calibrated(gaussians(500, 3.0)), 100 * torch.randn(500, 4)
    probabilities = model.predict_proba(z)
    assert torch.equal(probabilities.argmax(dim=1), model.predict(z))
    torch.testing.assert_close(probabilities.sum(dim=1), torch.ones(500))


def test_a_set_without_errors_does_not_give_certainty():
    z, y = gaussians(100, 0.1)
    assert 0.98 < calibrated((z, y)).predict_proba(z).amax(dim=1).mean() < 0.999


def test_the_units_do_not_matter():
    z, y = gaussians(500, 3.0)
    small, large = calibrated((z, y)), calibrated((10 * z, y), mean=10 * MEAN)
    torch.testing.assert_close(small.ood_score(z), large.ood_score(10 * z))
    torch.testing.assert_close(
        small.predict_proba(z), large.predict_proba(10 * z), atol=1e-3, rtol=0
    )


def test_the_score_is_a_distance_in_each_cells_own_radius():
    std = torch.tensor([0.2, 0.4, 0.6, 0.8])
    model = calibrated(gaussians(40_000, std))
    one_away = (MEAN + 1) * torch.eye(4)
    torch.testing.assert_close(model.ood_score(one_away), 1 / (std * 2), rtol=0.03, atol=0)


def test_a_class_that_was_never_seen_takes_the_pooled_radius():
    z, y = gaussians(4000, 0.5)
    model = calibrated((z[y != 3], y[y != 3]))
    assert model.ood_score(torch.tensor([[0, 0, 0, MEAN + 1]])) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("rate", [0.02, 0.3, 0.9])
def test_it_abstains_at_the_chosen_rate_on_the_least_sure(rate):
    model, (z, _) = calibrated(gaussians(10_000, 3.0)), gaussians(10_000, 3.0)
    answers, confidence = model.predict(z, abstain=rate), model.predict_proba(z).amax(dim=1)
    abstained = answers == -1
    assert abstained.double().mean() == pytest.approx(rate, abs=4 * math.sqrt(2 * rate / 10_000))
    assert confidence[abstained].max() <= confidence[~abstained].min()
    assert torch.equal(answers[~abstained], model.predict(z)[~abstained])


def test_it_abstains_on_nan():
    model = calibrated(gaussians(100, 3.0))
    assert model.predict(torch.full((1, 4), math.nan), abstain=0.01) == -1


def test_a_loader_and_inference_mode_give_the_same():
    z, y = gaussians(300, 3.0)
    with torch.inference_mode():
        model = calibrated(DataLoader(TensorDataset(z, y), batch_size=7))
    assert torch.equal(model.predict_proba(z), calibrated((z, y)).predict_proba(z))


def test_on_real_images(trained, digits):
    model, (x, y) = trained("gccs").train(), digits.test.sample(None).tensors()
    before = everything_about(model)
    model.calibrate((x[:200], y[:200]))
    after = everything_about(model)
    after["state"] = {k: v for k, v in after["state"].items() if not k.startswith("calibration.")}
    assert after == before
    assert torch.equal(model.eval()(x), trained("gccs")(x))
    scores = model.ood_score(torch.cat([x[200:], 1 - x[200:]]))
    assert roc_auc_score([0] * 250 + [1] * 250, scores) > 0.95


def test_it_is_saved(tmp_path):
    z, y = gaussians(300, 3.0)
    save(model := calibrated((z, y)), tmp_path / "model")
    loaded = load(tmp_path / "model", backbone=nn.Identity())
    assert torch.equal(loaded.predict_proba(z), model.predict_proba(z))
    assert torch.equal(loaded.ood_score(z), model.ood_score(z))
    assert torch.equal(loaded.predict(z, abstain=0.2), model.predict(z, abstain=0.2))


def test_a_stored_calibration_still_loads(images):
    """The file was calibrated on these images."""
    model, (x, y) = load(DATA / "format-1-calibrated.safetensors", backbone=tiny_network()), images
    assert (model.predict(x, abstain=0.2) == -1).sum() == 20
    assert model.ood_score(x).square().mean() == pytest.approx(1, abs=0.1)
    confidence, answers = model.predict_proba(x).max(dim=1)
    assert abs(confidence.mean() - (answers == y).float().mean()) < 0.03


@pytest.mark.parametrize(
    "use",
    [
        GCCSClassifier.predict_proba,
        GCCSClassifier.ood_score,
        lambda model, x: model.predict(x, abstain=0.1),
    ],
)
def test_a_checkpoint_without_calibration_asks_for_it(use, images):
    model = load(DATA / "format-1.safetensors", backbone=tiny_network())
    with pytest.raises(RuntimeError, match=r"model\.calibrate"):
        use(model, images[0])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda z, y: [], "no batches"),
        (lambda z, y: (z[:5], y[:5]), "at least 20"),
        (lambda z, y: (z, y + 1), "from 0 to 3"),
        (lambda z, y: (z, y.float()), "integer"),
        (lambda z, y: (z, y[1:]), "for each image"),
        (lambda z, y: (z / 0, y), "NaN or infinite"),
        (lambda z, y: z, "DataLoader"),
        (TensorDataset, "DataLoader"),
    ],
)
def test_bad_data_is_refused_and_the_old_calibration_stays(spoil, message):
    z, y = gaussians(100, 3.0)
    model = calibrated((z, y))
    before = model.predict_proba(z)
    with pytest.raises(ValueError, match=message):
        model.calibrate(spoil(z, y))
    assert torch.equal(model.predict_proba(z), before)


@pytest.mark.parametrize("rate", [-0.1, 1, 5, True, math.nan])
def test_a_bad_rate_is_refused(rate):
    with pytest.raises(ValueError, match="abstain"):
        calibrated(gaussians(100, 3.0)).predict(torch.zeros(1, 4), abstain=rate)
