import pytest
import torch
from torch.nn.functional import cross_entropy, pad

from gccs_bench.data.feed import correct
from gccs_bench.data.loading import load_dataset
from gccs_bench.defenses.defense import Defense
from gccs_bench.defenses.parts import Context
from gccs_bench.models.networks import build_network, shake
from gccs_bench.options.sections import Schedule, Training
from gccs_bench.storage.work import Work
from gccs_bench.training.augmentation import augment
from gccs_bench.training.loop import measure_batch_norm, train
from gccs_bench.training.step import Replica
from gccs_bench.training.trainer import Trainer
from support import save_images, tiny_network


def plain(model, x, y):
    return cross_entropy(model(x), y)


@pytest.mark.parametrize(
    ("name", "classes", "millions"),
    [("resnet18-small", 10, 11.2), ("shake-shake-96", 10, 26.2), ("shake-shake-112", 100, 35.7)],
)
def test_parameter_counts(name, classes, millions):
    with torch.device("meta"):
        network = build_network(name, (3, 32, 32), classes)
    assert sum(map(torch.numel, network.parameters())) / 1e6 == pytest.approx(millions, abs=0.05)


@pytest.mark.parametrize("name", ["resnet10t", "torchvision/resnet18", "shufflenet_v2_x0_5"])
def test_library_models_take_grey_images(name):
    assert build_network(name, (1, 28, 28), 4)(torch.rand(2, 1, 28, 28)).shape == (2, 4)


def test_shake_draws_anew_for_the_backward_pass():
    left, right = (torch.full((2000, 1, 1, 2), value, requires_grad=True) for value in (1.0, 0.0))
    mixed = shake(left, right)
    mixed.sum().backward()
    torch.testing.assert_close(left.grad + right.grad, torch.ones_like(left))
    torch.testing.assert_close(mixed[..., 0], mixed[..., 1])
    weights = torch.stack([mixed[:, 0, 0, 0].detach(), left.grad[:, 0, 0, 0]])
    assert weights.var(dim=1).tolist() == pytest.approx([1 / 12] * 2, abs=0.01)
    assert weights.corrcoef()[0, 1].abs() < 0.1


@pytest.mark.parametrize(("kind", "count"), [("crop", 9), ("crop-flip", 18)])
def test_augmentation_gives_every_shift_and_nothing_else(kind, count):
    image = torch.rand(3, 8, 10)
    shifts = [pad(image, [1] * 4)[:, i : i + 8, j : j + 10] for i in range(3) for j in range(3)]
    expected = torch.stack(shifts + [shift.flip(2) for shift in shifts])[:count]
    found = augment(image.expand(400, -1, -1, -1), kind)
    assert torch.equal(found.unique(dim=0), expected.unique(dim=0))


@pytest.mark.parametrize(("kind", "mirrored"), [("warp", 0), ("warp-flip", 0.5)])
def test_a_warp_keeps_the_picture_and_mirrors_only_when_asked(kind, mirrored):
    image = torch.linspace(0.2, 0.8, 20).expand(400, 3, 16, -1)
    found = augment(image, kind, torch.Generator().manual_seed(0))
    slope = found[..., 10:].mean(dim=(1, 2, 3)) - found[..., :10].mean(dim=(1, 2, 3))
    assert slope.abs().min() > 0.1 and found.min() >= 0 and found.max() <= 1
    assert float((slope < 0).float().mean()) == pytest.approx(mirrored, rel=0.15)
    part = augment(image[100:200], kind, torch.Generator().manual_seed(0), 400, slice(100, 200))
    torch.testing.assert_close(part, found[100:200])


@pytest.mark.parametrize(("epochs", "steps"), [(0.5, 5), (2, 20), (2.3, 23)])
def test_a_fraction_of_an_epoch(digits, epochs, steps):
    seen = []

    def counted(model, x, y):
        seen.append(len(x))
        return plain(model, x, y)

    network = build_network("small", digits.shape, 10)
    train(network, counted, digits.train.sample(200), Schedule(batch_size=20), 0, epochs=epochs)
    assert seen == [20] * steps


def test_frozen_batch_norm_keeps_its_statistics_when_the_others_are_measured():
    live, frozen = torch.nn.BatchNorm1d(2), torch.nn.BatchNorm1d(2).eval()
    frozen.train = lambda mode: frozen
    frozen.running_mean.fill_(7)
    x = torch.rand(10, 2)
    measure_batch_norm(torch.nn.Sequential(live, frozen), [x])
    torch.testing.assert_close(live.running_mean, x.mean(dim=0))
    assert frozen.running_mean.tolist() == [7, 7]


def accuracy_on(images):
    return lambda model: float(correct(model, images).float().mean())


@pytest.mark.parametrize(("optimizer", "averaging"), [("adamw", 0), ("sgd", 0.5), ("muon", 0)])
def test_a_resumed_run_equals_an_unbroken_one(digits, tmp_path, optimizer, averaging):
    schedule, steps = Schedule(epochs=3, optimizer=optimizer, augmentation="crop"), []

    def interrupted(model, x, y):
        steps.append(1)
        if len(steps) == 15:
            raise KeyboardInterrupt
        return plain(model, x, y)

    def run(loss, work):
        torch.manual_seed(1)
        model = build_network("small", (1, 8, 8), 10)
        options = {"score": accuracy_on(digits.test), "averaging": averaging, "work": work}
        train(model, loss, digits.train, schedule, 0, **options)
        return model.state_dict()

    with pytest.raises(KeyboardInterrupt):
        run(interrupted, Work(tmp_path).under("epochs"))
    resumed = run(interrupted, Work(tmp_path).under("epochs"))
    assert len(steps) == 15 + 2 * 11
    torch.testing.assert_close(resumed, run(plain, None), rtol=0, atol=0)


def test_a_weight_that_the_loss_never_meets_still_counts_as_divergence(digits):
    model = tiny_network()
    model.unused = torch.nn.Parameter(torch.tensor(torch.nan))
    assert train(model, plain, digits.train.sample(50), Schedule(epochs=1), 0).diverged


def test_the_best_epoch_on_validation_is_kept(digits):
    steps, model = [], tiny_network()

    def unlearning(model, x, y):
        steps.append(1)
        return plain(model, x, y if len(steps) <= 11 else (y + 1) % 10)

    schedule = Schedule(epochs=3, learning_rate=0.02)
    outcome = train(model, unlearning, digits.train, schedule, 0, score=accuracy_on(digits.test))
    assert outcome.epoch == 1
    assert correct(model, digits.test).float().mean() > 0.6


def test_neither_decoders_nor_keeping_images_change_anything(digits, tmp_path, monkeypatch):
    save_images(tmp_path, *digits.train.sample(80).tensors())
    weights = []
    setup = Training(epochs=2, batch_size=16, augmentation="crop-flip", eps=0.1)
    for decoders, kept in ((0, 0), (2, 0), (2, 2000), (2, 10**6)):
        monkeypatch.setattr("gccs_bench.data.image_files.MOST_CACHED_BYTES", kept)
        data = load_dataset(str(tmp_path))
        trainer = Trainer(data, setup, torch.device("cpu"), Replica(decoders=decoders))
        weights.append(trainer.fit(Defense.parse("gccs-robust"), seed=0)[0].state_dict())
    torch.testing.assert_close(weights[1:], weights[:-1], rtol=0, atol=0)


@pytest.mark.slow
def test_compiled_training_learns_the_same(digits):
    def weights(name, compiled):
        torch.manual_seed(0)
        model, graphs = tiny_network(), torch._dynamo.utils.counters["stats"]["unique_graphs"]
        loss = Defense.parse(name).loss(Context(0.1))
        schedule = Schedule(epochs=1, batch_size=20, optimizer="sgd", learning_rate=0.01)
        train(model, loss, digits.train.sample(60), schedule, 0, replica=Replica(compile=compiled))
        return model.state_dict(), torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs

    for name, has_graph in (("gccs", True), ("jacobian", False)):
        (plain, _), (compiled, graphs) = weights(name, False), weights(name, True)
        torch.testing.assert_close(compiled, plain, rtol=1e-3, atol=1e-4)
        assert bool(graphs) == has_graph


@pytest.mark.parametrize("name", ["trades", "pgd-at", "gccs-robust"])
def test_adversarial_training_under_bf16_reaches_every_weight(digits, name):
    """Autocast's cache would keep the attack's copies of the weights, which have no gradient."""
    setup = Training(epochs=1, weight_decay=0, precision="bf16", eps=0.1, train_attack_steps=1)
    trainer, defense = Trainer(digits, setup, torch.device("cpu")), Defense.parse(name)
    before = dict(trainer.untrained(defense, 0).named_parameters())
    model, _ = trainer.fit(defense, 0, images=digits.train.sample(256))
    assert [key for key, weight in model.named_parameters() if weight.equal(before[key])] == []


def test_a_network_that_flattens_with_view(digits):
    setup = Training(model="support:flattens_with_view", epochs=5, learning_rate=0.02)
    model, _ = Trainer(digits, setup, torch.device("cpu")).fit(Defense.parse("cross-entropy"), 0)
    assert correct(model, digits.test).double().mean() > 0.7
