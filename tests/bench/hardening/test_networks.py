"""`gccs_bench.harden`, on every kind of network and data that it takes."""

import copy
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

import gccs_bench
import gccs_plugin
from support import Then, accuracy, everything_about, kinds, tiny_network

SHORT = {"eps": 0.1, "epochs": 4, "learning_rate": 0.01, "effort": "quick", "attack_images": 60}
SHORT["max_clean_drop"] = 0.1


def fitted(network, x, y):
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(x), y).backward()
        optimizer.step()
    return network.eval()


@pytest.fixture(scope="module")
def sets(digits):
    return digits.train.sample(500).tensors(), digits.test.sample(240).tensors()


@pytest.fixture(scope="module")
def shared_network(sets):
    torch.manual_seed(0)
    return fitted(tiny_network(), *sets[0])


@pytest.fixture
def network(shared_network):
    return copy.deepcopy(shared_network)


def reported_images(report, test):
    rows = report.after.provenance.sources
    return test[0][rows], test[1][rows]


class InEvalMode(Then):
    def forward(self, x):
        return self.model(x) if self.training else super().forward(x)


def exported(network):
    shapes = ({0: torch.export.Dim.AUTO},)
    return torch.export.export(network, (torch.rand(4, 1, 8, 8),), dynamic_shapes=shapes).module()


def weight_normalised(network):
    nn.utils.parametrizations.weight_norm(network[-1])
    return network


def test_it_returns_a_copy_and_leaves_the_model_alone(network, sets, in_tmp):
    network.train()[0].requires_grad_(False)
    before = everything_about(network)
    with torch.no_grad():
        report = gccs_bench.harden(network, *sets, **SHORT | {"attack_images": 200})
    assert everything_about(network) == before and not list(in_tmp.iterdir())
    x, y = reported_images(report, sets[1])
    assert len(x) + report.selection.images == 240 and not report.model.training
    for model, audit in ((network.eval(), report.before), (report.model, report.after)):
        assert audit.clean == pytest.approx(accuracy(model, x, y))
        assert audit.robust == pytest.approx(accuracy(model, audit.adversarial, y))
    assert gccs_bench.compare(report.after, report.before).interval[0] > 0
    right = report.model(x).argmax(dim=1) == y
    by_class = [float(right[y == label].double().mean()) for label in range(10)]
    assert [one.clean.after for one in report.classes] == pytest.approx(by_class)
    assert report.balanced.after == pytest.approx(sum(by_class) / 10)


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "wrapped",
    [
        nn.DataParallel,
        lambda network: torch.compile(network, backend="eager"),
        torch.jit.script,
        lambda network: torch.jit.trace(network, torch.rand(4, 1, 8, 8)),
        exported,
        weight_normalised,
        lambda network: InEvalMode(network, lambda z: z.softmax(1)),
        lambda network: Then(network, lambda z: {"logits": z}),
        lambda network: gccs_plugin.wrap(
            network, 10, keep_head=True, normalize=False, input_shape=(1, 8, 8)
        ),
    ],
    ids=[
        "parallel",
        "compiled",
        "scripted",
        "traced",
        "exported",
        "weight-norm",
        "eval-softmax",
        "dict",
        "wrap",
    ],
)
def test_a_wrapped_network_hardens(wrapped, network, sets):
    model = wrapped(network)
    report = gccs_bench.harden(model, *sets, **SHORT | {"epochs": 8})
    assert report.model.state_dict().keys() == model.state_dict().keys()
    assert report.after.robust > report.before.robust + 0.05 and report.history[-1][1] > 0.5


def test_a_sigmoid_in_eval_mode_alone(sets):
    train, test = ((x, y % 2) for x, y in sets)
    one = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 1))
    fitted(Then(one, lambda z: nn.functional.pad(z, (1, 0))), *train)
    plain = gccs_bench.harden(one, train, test, **SHORT)
    report = gccs_bench.harden(InEvalMode(one, torch.sigmoid), train, test, **SHORT)
    assert [epoch.loss for epoch in report.history] == [epoch.loss for epoch in plain.history]


@pytest.mark.parametrize("is_permanent", [True, False])
def test_pruned_weights_stay_zero(is_permanent, network, sets):
    prune.l1_unstructured(network[-1], "weight", 0.5)
    is_zero = network[-1].weight == 0
    if is_permanent:
        prune.remove(network[-1], "weight")
    hardened = gccs_bench.harden(network, *sets, **SHORT).model
    hardened(sets[1][0])
    assert torch.equal(hardened[-1].weight == 0, is_zero)


def test_only_an_adapter_is_trained(network, sets, in_tmp):
    config = peft.LoraConfig(r=4, target_modules=["0", "4"])
    model = peft.get_peft_model(copy.deepcopy(network), config).eval()
    report = gccs_bench.harden(model, *sets, **SHORT | {"epochs": 8})
    report.model.save_pretrained("adapter")
    loaded = peft.PeftModel.from_pretrained(network, "adapter")
    torch.testing.assert_close(loaded(sets[1][0]), report.model(sets[1][0]))
    assert report.after.robust > report.before.robust


@pytest.mark.parametrize("ending", [lambda z: z, lambda z: z.softmax(1)])
def test_dropped_classes_are_never_predicted(ending, network, sets):
    model, kept = Then(network, ending), torch.tensor([1, 3, 8])
    train, test = ((x[rows := torch.isin(y, kept)], y[rows]) for x, y in sets)
    with pytest.raises(ValueError, match=r"no training images of the classes '0', '2'.*--mask"):
        gccs_bench.harden(model, train, test, **SHORT)
    options = SHORT | {"epochs": 10, "mask_other_classes": True}
    report = gccs_bench.harden(model, train, sets[1], **options)
    predictions = report.model(torch.cat([sets[1][0], torch.rand(100, 1, 8, 8)])).argmax(dim=1)
    assert torch.isin(predictions, kept).all() and len(report.dropped) == 7
    x, y = reported_images(report, sets[1])
    assert report.after.clean == pytest.approx(accuracy(report.model, x, y))
    assert kinds([*report.before.warnings, *report.after.warnings]) <= {"probabilities"}


def test_a_rare_class_is_not_given_up():
    y = (torch.arange(3000) % 20 == 0).long()
    x = (0.5 + 0.12 * torch.randn(3000, 1, 8, 8) + 0.06 * y.view(-1, 1, 1, 1)).clamp(0, 1)
    train, test = (x[:1000], y[:1000]), (x[1000:], y[1000:])
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
    model[1].weight.data, model[1].bias.data = torch.eye(2)[:, 1:].repeat(1, 64), torch.zeros(2)
    model[1].bias.data[1] = -64 * 0.535
    report = gccs_bench.harden(model, train, test, mean=0, std=1, **SHORT | {"eps": 0.04})
    selection = report.selection
    trained = selection.candidates[0]
    assert trained.clean > selection.floor and trained.balanced < 0.7 < selection.original.balanced
    assert report.model is None or accuracy(report.model, test[0][test[1] == 1], 1) > 0.6


def test_loaders_give_what_their_samplers_draw(network, sets, in_tmp):
    everything = TensorDataset(*map(torch.cat, zip(*sets, strict=True)))
    train, validation, test = (
        DataLoader(everything, 50, sampler=SubsetRandomSampler(rows))
        for rows in (range(500), range(500, 640), range(640, 740))
    )
    report = gccs_bench.harden(network, train, test, validation=validation, out="h", **SHORT)
    sizes = report.settings["training_images"], report.selection.images, report.clean.images
    assert sizes == (500, 140, 100) and Path("h/report.html").exists()
    written = safetensors.torch.load_file("h/weights.safetensors")
    torch.testing.assert_close(written, report.model.state_dict())


def test_a_row_has_its_own_options(network, sets):
    own = {"steps": 1, "learning_rate": 1e-12, "weight_decay": 0.5}
    train, test = (DataLoader(TensorDataset(*one), 64, shuffle=True) for one in sets)
    options = SHORT | {"defense": "pgd-at", "options": {"pgd-at": own}, "epochs": 1}
    report = gccs_bench.harden(network, train, test, **options)
    (ran,) = report.settings["recipes"].values()
    assert [ran[key] for key in ("attack_steps", "learning_rate", "weight_decay")] == [
        *own.values()
    ]
    assert "feature_weight" not in ran
    if report.model:  # Batch norm's new statistics may gain a little.
        torch.testing.assert_close(report.model[0].weight, network[0].weight)


class FailsInTraining(Then):
    def forward(self, x):
        z = self.model(x)
        return z.detach() if self.training else z


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda one: torch.jit.freeze(torch.jit.script(one)), {}, "no weights that can be trained"),
        (FailsInTraining, {}, "cannot be trained"),
        (lambda one: one, {"validation_set": "x"}, "validation="),
        (lambda one: one, {"epoch": 3}, "epochs"),
        (lambda one: one, {"hold_out": 240}, "leaves none"),
        (lambda one: one, {"train_images": 5}, "no sampled training images"),
    ],
)
def test_it_refuses_before_any_work(change, options, message, network, sets, in_tmp):
    with pytest.raises(ValueError, match=message):
        gccs_bench.harden(change(network), *sets, out="h", **SHORT | options)
    assert not list(in_tmp.iterdir())


def test_a_class_that_cannot_be_measured_or_dropped_is_refused(network, sets):
    train, (x, y) = sets
    with pytest.raises(ValueError, match="no unseen test images of the class '9'"):
        gccs_bench.harden(network, train, (x[y < 9], y[y < 9]), **SHORT)
    network[-1].bias = None
    few = [(x[y < 3], y[y < 3]) for x, y in sets]
    with pytest.raises(ValueError, match="no bias"):
        gccs_bench.harden(network, *few, mask_other_classes=True, **SHORT)
