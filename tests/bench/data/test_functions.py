"""`--dataset module:function`."""

import json
import random
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset, random_split
from torchvision import datasets, transforms

import gccs_bench
import linear
from gccs_bench.cli import main
from gccs_bench.data.feed import Feed
from gccs_bench.data.loading import load_dataset
from gccs_bench.training import loop
from linear import X, Y
from support import accuracy, save_images

pytestmark = pytest.mark.usefixtures("in_tmp", "short_search")

DATA = "--dataset=mine:data"
TEST = TensorDataset(X, Y)


@pytest.fixture
def give(monkeypatch):
    """Makes mine:data return these sets, or be this function."""
    monkeypatch.setitem(sys.modules, "mine", module := ModuleType("mine"))
    return lambda function=None, **sets: setattr(module, "data", function or (lambda: sets))


@pytest.fixture
def train(digits):
    return TensorDataset(*digits.train[digits.train.positions >= 50].sample(120).tensors())


class Noisy:
    """It draws from each of the global generators, and keeps what it gave."""

    def __init__(self, items, draw=lambda: random.random() + np.random.rand() + torch.rand(())):
        self.items, self.draw, self.given = items, draw, []

    def __len__(self):
        return len(self.items)

    def __getitem__(self, at):
        x, y = self.items[at]
        self.given.append((at, shift := float(self.draw()) / 30))
        return 0.9 * x + shift, y


def named(items, classes):
    items = Subset(items, range(len(items)))
    items.classes = classes
    return items


def test_an_audit_needs_only_the_test_set(give, gccs_audit):
    give(test=TEST)
    done = gccs_audit("linear:trained", DATA)
    assert done.report["survived"] == linear.survivors().tolist() and "unseen" not in done.text


def test_class_names_keep_the_users_order(give, gccs_audit, train):
    names = list("zyxwvutsrq")
    halves = [Subset(named(TEST, names), rows) for rows in (range(25), range(25, 50))]
    give(train=train, test=ConcatDataset(halves))
    report = gccs_audit("linear:trained", DATA).report
    assert report["labels"] == Y.tolist() and list(report["class_names"].values()) == names
    assert main(["train", DATA, "--epochs=1", "--out=m"]) == 0
    assert gccs_bench.load("m").class_names == tuple(names)


def test_the_pixels_are_those_of_the_users_transform(give, gccs_audit):
    save_images("photos", X, Y)
    steps = transforms.Compose([transforms.Resize((40, 36)), transforms.ToTensor()])
    give(test=(items := datasets.ImageFolder("photos", steps)))
    torch.save(timm.create_model("test_resnet", num_classes=10).state_dict(), "w.pth")
    model = ["w.pth", "--model=test_resnet", "--mean=0", "--std=1", DATA, "--eps=0"]
    assert gccs_audit(*model).status == 0
    (report,) = gccs_bench.load_audit("audit")
    assert torch.equal(report.adversarial, torch.stack([x for x, _ in items]))
    done = gccs_audit(*model, "--image-size=32")
    assert done.status == 2 and "--image-size" in done.text


def test_a_published_models_own_resizing_is_not_applied(give, gccs_audit):
    give(test=TensorDataset(X.repeat(1, 1, 5, 5), Y))
    config = transformers.ResNetConfig(hidden_sizes=[8], depths=[1], num_labels=10)
    transformers.ResNetForImageClassification(config).save_pretrained("published")
    transformers.ViTImageProcessor(size=32).save_pretrained("published")
    done = gccs_audit("published", DATA, "--eps=0")
    assert done.status == 0 and "at 3×40×40." in done.text


def test_a_table_hardening_and_validation_images(give, train, digits):
    x, y = train.tensors
    give(train=Subset(train, range(90)), validation=TensorDataset(x[90:], y[90:]), test=TEST)
    short = {"epochs": 2, "attacks": [], "curve_images": 0, "effort": "quick", "tuning": "never"}
    gccs_bench.table(dataset="mine:data", defenses=["cross-entropy"], **short)
    (results,) = Path("runs").glob("mine-data-*/results.json")
    record = json.loads(results.read_text())["protocol"]["data"]
    assert (record["train_images"], record["validation_images"]) == (90, 30)
    untrained = linear.build()  # Training on so few images is sure to improve only such a model.
    torch.save(untrained.state_dict(), "weights.pt")
    given = ["weights.pt", "--model=linear:build", "--mean=0", "--std=1"]
    harden = ["harden", *given, DATA, "--eps=0.05", "--epochs=20", "--effort=quick"]
    assert main([*harden, "--learning-rate=0.05", "--max-clean-drop=1", "--out=hard"]) == 0
    record = json.loads(Path("hard/hardening.json").read_text())
    assert record["validation"]["images"] == 30
    clean = json.loads(Path("hard/before/audit.json").read_text())["reports"][0]["clean"]
    assert clean == accuracy(untrained, X, Y)
    assert main([*harden, "--out=other", "--hold-out=10"]) == 2


def test_random_transforms_are_fresh_each_epoch_and_a_run_resumes_exactly(give, train, monkeypatch):
    give(train=(noisy := Noisy(train)), test=TEST)
    command = ["train", DATA, "--epochs=3"]
    assert main([*command, "--out=whole"]) == 0
    assert len({shift for at, shift in noisy.given if at == 100}) >= 4

    def interrupted(self, epoch, generator, original=loop._Run.epoch):
        if epoch == 2:
            raise KeyboardInterrupt
        return original(self, epoch, generator)

    with monkeypatch.context() as patch:
        patch.setattr(loop._Run, "epoch", interrupted)
        assert main([*command, "--out=resumed"]) != 0
    random.seed(5), np.random.seed(5), noisy.given.clear()
    assert main([*command, "--out=resumed"]) == 0
    assert Path("resumed").read_bytes() == Path("whole").read_bytes()
    assert len(noisy.given) < 4 * len(noisy) + 300


def test_processes_that_read_change_nothing(give, train):
    give(train=Noisy(train), test=TEST)
    split, plan = load_dataset("mine:data").train, torch.arange(120).split(40)
    alone, shared = (
        torch.cat([x for x, _ in Feed(split, torch.device("cpu"), count).batches(plan, draw=7)])
        for count in (0, 2)
    )
    assert torch.equal(alone, shared) and not torch.equal(alone, split.tensors()[0])


def test_a_random_split_is_the_same_in_every_run(give, train):
    give(lambda: dict(zip(("train", "test"), random_split(Noisy(train), [100, 20]), strict=True)))
    first, state = load_dataset("mine:data").fingerprint, torch.manual_seed(3).get_state()
    assert load_dataset("mine:data").fingerprint == first
    assert torch.equal(torch.get_rng_state(), state)


def test_training_images_are_left_out_of_the_test_set(give, gccs_audit):
    give(train=Subset(TEST, range(30)), test=TEST)
    assert gccs_audit("linear:trained", DATA).report["labels"] == Y[30:].tolist()


def test_a_path_that_exists_is_no_function(give):
    give(test=TEST)
    save_images("mine:data", X[:20], Y[:20])
    assert len(load_dataset("mine:data", purpose="audit").test) == 20


FAULTS = {
    "Normalize": {"test": TensorDataset((X - 0.3) / 0.4, Y)},
    "by 255": {"test": TensorDataset(X * 255, Y)},
    "uint8": {"test": TensorDataset((X * 255).byte(), Y)},
    "not finite": {"test": TensorDataset(X / 0, Y)},
    "PIL.*ToTensor": {"test": [(Image.new("L", (8, 8)), 0)]},
    "channels first": {"test": TensorDataset(X.permute(0, 2, 3, 1), Y)},
    "Item 1 .*one size": {"test": [(X[0], 0), (X[1, :, 1:], 1)]},
    "one shape": {"test": TensorDataset(X[..., 1:], Y)},
    "DataLoader": {"test": DataLoader(TEST)},
    "TensorDataset": {"test": (X, Y)},
    "is empty": {"test": []},
    "must be a pair": {"test": [{"image": X[0], "label": 0}]},
    'no "test"': {"test": None},
    'no "train"': {"train": None},
    "unknown key 'val'": {"val": TEST},
    "label -1": {"test": [(X[0], -1)]},
    "label 0.5": {"test": [(X[0], 0.5)]},
    "label 'cat'": {"test": [(X[0], "cat")]},
    "label tensor": {"test": TensorDataset(X, torch.eye(10)[Y])},
    "names only 2": {"test": named(TEST, ["a", "b"])},
    "different .classes": {
        "test": named(TEST, list("abcdefghij")),
        "validation": named(TEST, ["b"]),
    },
    "train lacks": {"test": [(X[0], 12)]},
    "generator of their own": {"test": Noisy(TEST, np.random.default_rng(0).random)},
    "are test images": {"validation": TEST},
    "Item 0 .*IndexError": {"test": Subset(TEST, [99])},
}


@pytest.mark.parametrize(("message", "sets"), FAULTS.items(), ids=FAULTS)
def test_a_fault_is_named(give, train, message, sets):
    give(**{"train": train, "test": TEST} | sets)
    with pytest.raises(ValueError, match=message):
        load_dataset("mine:data")


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda: (TEST, TEST), "a tuple"), (lambda root: {}, "no arguments"), (TEST, "a function")],
)
def test_a_function_of_another_kind(give, function, message):
    give(function)
    with pytest.raises(ValueError, match=message):
        load_dataset("mine:data")
