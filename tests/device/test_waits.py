"""How often the host waits for the device."""

from collections import Counter

import pytest
import torch

import gccs_bench
import gccs_plugin
from gccs_bench.data import feed as feed_module
from gccs_bench.data.dataset import as_floats
from gccs_bench.data.loading import load_dataset
from gccs_bench.defenses.defense import Defense
from gccs_bench.options.sections import Training
from gccs_bench.training.trainer import Trainer
from linear import X, Y
from support import Then, save_images, tiny_network


@pytest.mark.parametrize(
    "options", [{}, {"weight": torch.ones(10), "cross_entropy": 1, "label_smoothing": 0.1}]
)
def test_the_losses_never_wait(device, toy, options):
    model = gccs_plugin.wrap(tiny_network(), 10, normalize=(0.3, 0.4)).to(device)
    criterion, x, y = model.criterion(**options), X.to(device), Y.to(device)
    soft = model(x).detach().softmax(dim=1)
    toy.WAITS.clear()
    for labels in (y, Y, soft):
        criterion(model(x), labels).backward()
    criterion(model(x[:4]), y[:4]).backward()
    for norm in ("linf", "l2", "l1", "l0"):
        gccs_plugin.robust_loss(model, criterion, x, y, eps=1, norm=norm, steps=2).backward()
    assert toy.WAITS == []


def test_a_later_batch_that_is_normalised_is_noticed_with_one_wait_in_50_calls(device, toy):
    model, x = gccs_plugin.wrap(tiny_network(), 10, normalize=(0.3, 0.4)).to(device), X.to(device)
    model(x)
    toy.WAITS.clear()
    with pytest.warns(UserWarning, match="normalises its own input"):
        model((x - 0.3) / 0.2)
        for _ in range(49):
            model(x)
    assert len(toy.WAITS) == 1


def waits_in_training(toy, device, data, name, steps, **schedule):
    setup = Training(epochs=1, batch_size=len(data.train) // steps, **schedule)
    trainer = Trainer(data, setup.but(eps=(0.1,), train_attack_steps=1), device)
    toy.WAITS.clear()
    trainer.fit(Defense.parse(name), seed=0)
    return Counter(toy.WAITS)


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        ("gccs+jacobian+pgd-at", "adamw"),
        ("mmc+trades", "sgd"),
        ("balanced-softmax+input-gradient", "sgd"),
        ("gccs-robust", "adamw"),
        ("gccs+n-fgsm", "muon"),
    ],
)
def test_more_training_steps_bring_no_more_waits(device, toy, digits, name, optimizer):
    options = {"optimizer": optimizer, "augmentation": "crop-flip"}
    few, many = (waits_in_training(toy, device, digits, name, n, **options) for n in (2, 5))
    assert few == many


@pytest.mark.parametrize("room", [10**9, 0])
def test_a_folder_that_fits_is_decoded_once(device, toy, tmp_path, monkeypatch, room):
    monkeypatch.setattr(feed_module, "MOST_RESIDENT_BYTES", room)
    save_images(tmp_path, X, Y)
    split = load_dataset(str(tmp_path)).train
    feed, rows = feed_module.Feed(split, device), torch.tensor([7, 0, 3])
    feed.keep_in_memory()
    expected = split[rows].tensors()
    for file in tmp_path.glob("*/*.png") if room else ():
        file.unlink()
    toy.WAITS.clear()
    ((x, y),) = feed.batches([rows])
    assert toy.WAITS == [] and x.device == y.device == device
    torch.testing.assert_close((as_floats(x.cpu()), y.cpu()), expected)


def test_data_that_the_device_has_no_room_for_is_streamed(device, toy, digits, monkeypatch):
    monkeypatch.setattr(toy.RULES, "memory", 10_000)
    feed = feed_module.Feed(digits.train, device)
    feed.keep_in_memory()
    ((x, _),) = feed.batches([torch.arange(5)])
    assert torch.equal(as_floats(x.cpu()), digits.train[:5].tensors()[0])


@pytest.mark.usefixtures("short_search")
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.5), ("l1", 1.5), ("l0", 2)])
def test_the_audit_waits_at_most_twice_for_each_call(device, toy, trained, images, norm, eps):
    calls = []
    model = Then(trained("gccs"), lambda z: calls.append(len(z)) or z).to(device)
    x, y = (one[:12].to(device) for one in images)
    toy.WAITS.clear()
    gccs_bench.audit(model, x, y, eps=eps, norm=norm)
    print(f"{len(toy.WAITS) / len(calls):.2f} waits for each call")
    for_the_digest = len(model.state_dict())  # The report's digest reads each weight once.
    assert len(toy.WAITS) <= 2 * len(calls) + for_the_digest, Counter(toy.WAITS).most_common(5)
