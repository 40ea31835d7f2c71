"""Files of weights as people save them."""

import argparse
import os
from pathlib import Path

import lightning
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gccs_bench
import gccs_plugin
import linear
from gccs_bench.cli import main
from gccs_bench.models.files import ModelOptions
from gccs_bench.models.sources import load_source
from linear import MEAN, STD, X, Y
from support import accuracy, bits, results_in, save_images

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FLAGS = ["--model=linear:build", "--dataset=test.npz", "--mean", MEAN, "--std", STD]
GOOD, OTHER = linear.for_normalised_input().state_dict(), linear.build().state_dict()


@pytest.fixture(autouse=True)
def test_file(in_tmp):
    np.savez("test.npz", x_test=X, y_test=Y)


def prefixed(prefix, weights=GOOD):
    return {prefix + key: value for key, value in weights.items()}


def optimizer_state():
    model = linear.build()
    optimizer = torch.optim.AdamW(model.parameters())
    model(X).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


SAVED = {
    "bare": lambda: GOOD,
    "double": lambda: {key: value.double() for key, value in GOOD.items()},
    "distributed": lambda: prefixed("module."),
    "compiled": lambda: {"net": prefixed("module._orig_mod.")},
    "training": lambda: {
        "epoch": 3,
        "optimizer": optimizer_state(),
        "model_state_dict": GOOD,
        "loss": torch.tensor(0.1),
        "best": np.float64(0.9),
        "history": np.arange(3),
    },
    "timm": lambda: {"args": argparse.Namespace(data=Path("data")), "state_dict": GOOD},
    "average alone": lambda: torch.optim.swa_utils.AveragedModel(
        linear.for_normalised_input()
    ).state_dict(),
}


@pytest.mark.parametrize("form", [*SAVED, "safetensors", "old format"])
def test_each_form_gives_the_optimum(gccs_audit, form):
    if form == "safetensors":
        safetensors.torch.save_file(prefixed("_orig_mod."), "weights.pth")
    else:
        content = SAVED.get(form, SAVED["training"])()
        torch.save(content, "weights.pth", _use_new_zipfile_serialization=form in SAVED)
    done = gccs_audit("weights.pth", *FLAGS, "--fail-on-warning")
    assert done.status == 0, done.text
    assert done.report["survived"] == linear.survivors().tolist()


class Lit(lightning.LightningModule):
    def __init__(self, rate=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.model, self.criterion = (
            linear.for_normalised_input(),
            nn.CrossEntropyLoss(torch.ones(10)),
        )

    def training_step(self, batch):
        return self.criterion(self.model(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


@pytest.mark.filterwarnings("ignore")
def test_a_file_that_lightning_wrote(gccs_audit):
    trainer = lightning.Trainer(
        max_steps=1, logger=False, enable_progress_bar=False, accelerator="cpu"
    )
    trainer.fit(Lit(), DataLoader(TensorDataset(X, Y), batch_size=10))
    done = gccs_audit(trainer.checkpoint_callback.best_model_path, *FLAGS)
    assert done.report["survived"] == linear.survivors().tolist()


@pytest.mark.parametrize(
    ("content", "plain", "average"),
    [
        ({"state_dict_ema": OTHER, "state_dict": GOOD}, "state_dict", "state_dict_ema"),
        (prefixed("ema.module.", OTHER) | prefixed("net."), "net", "ema"),
    ],
)
def test_two_sets_of_weights(gccs_audit, content, plain, average):
    torch.save(content, "weights.pth")
    done = gccs_audit("weights.pth", *FLAGS)
    assert f"Weights: {plain} in" in done.text and f"holds {average};" in done.text
    assert done.report["survived"] == linear.survivors().tolist()
    assert gccs_audit("weights.pth", *FLAGS, "--weights-key", average).report["clean"] < 0.5
    assert average in gccs_audit("weights.pth", *FLAGS, "--weights-key", "best").text


def scaled_by(owner, mean="mean", std="std"):
    return {owner + mean: torch.full((1, 1, 1), MEAN), owner + std: torch.full((1, 1, 1), STD)}


def wrapped_state():
    model = gccs_plugin.wrap(
        linear.for_normalised_input(), 10, keep_head=True, normalize=(MEAN, STD)
    )
    return model.state_dict()


WITH_STATISTICS = {
    "wrap": wrapped_state,
    "wrap under DDP": lambda: {"model": prefixed("module.", wrapped_state())},
    "beside the weights": lambda: {"state_dict": GOOD, "mean": [MEAN], "std": [STD]},
    "in the arguments": lambda: {"net": GOOD, "args": argparse.Namespace(mean=MEAN, std=STD)},
    "MadryLab's": lambda: {
        "model": prefixed("module.model.")
        | scaled_by("module.normalizer.", "new_mean", "new_std")
        | prefixed("module.attacker.model.")
        | scaled_by("module.attacker.normalize.", "new_mean", "new_std")
    },
}


@pytest.mark.parametrize("flags", [FLAGS[:2], FLAGS], ids=["unasked", "stated too"])
@pytest.mark.parametrize("form", WITH_STATISTICS)
def test_stored_statistics_are_applied_once(gccs_audit, form, flags):
    torch.save(WITH_STATISTICS[form](), "weights.pth")
    done = gccs_audit("weights.pth", *flags, "--fail-on-warning")
    assert done.status == 0, done.text
    assert done.report["survived"] == linear.survivors().tolist()


def test_the_state_dict_of_a_wrapped_timm_model(gccs_audit):
    model = gccs_plugin.wrap(timm.create_model("test_resnet"), 4).eval()
    x = torch.randint(256, (20, 3, 32, 32)) / 255 * torch.rand(20, 3, 1, 1).round()
    with torch.no_grad():
        model.backbone.fc.bias -= model.backbone(model.normalize(x)).mean(dim=0)
    np.savez("test.npz", x_test=x, y_test=(y := model(x).argmax(dim=1)))
    torch.save(model.state_dict(), "weights.pt")
    done = gccs_audit("weights.pt", "--model=test_resnet", "--dataset=test.npz", "--eps=0")
    assert done.report["clean"] == 1 and len(y.unique()) > 1


def test_stored_class_names_decide_the_order(gccs_audit):
    names = [f"digit {letter}" for letter in "jihgfedcba"]
    save_images("data", X, Y, names)
    torch.save({"model": GOOD, "class_to_idx": {one: at for at, one in enumerate(names)}}, "w.pth")
    done = gccs_audit("w.pth", *FLAGS, "--dataset=data")
    assert sum(done.report["survived"]) == linear.survivors().sum() and "by name" in done.text


@pytest.mark.parametrize(("name", "aux_logits"), [("inception_v3", True), ("googlenet", False)])
def test_weights_fine_tuned_from_torchvisions_inceptions(name, aux_logits):
    options = {"transform_input": True, "aux_logits": aux_logits, "init_weights": False}
    theirs = torchvision.models.get_model(name, num_classes=3, **options).eval()
    torch.save(theirs.state_dict(), "weights.pth")
    opened = load_source("weights.pth", ModelOptions(f"torchvision/{name}"), (3, 299, 299), 3)
    x, normalize = torch.rand(1, 3, 96, 96), torchvision.transforms.Normalize(*IMAGENET)
    with torch.no_grad():
        assert torch.equal(opened.network.eval()(opened.own.layer()(x)), theirs(normalize(x)))


def test_a_tag_that_timm_lacks(gccs_audit):
    torch.save(GOOD, "weights.pth")
    done = gccs_audit("weights.pth", "--model=resnet18.a9_in1k", "--dataset=test.npz")
    assert done.status == 2 and "a9_in1k" in done.text


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (linear.trained(), "torch.save(model.state_dict()"),
        ({"state_dict": GOOD, "note": RunsCode()}, "can run code"),
        ({"1.weight": GOOD["1.weight"]}, "Missing: 1.bias"),
        (GOOD | {"2.weight": torch.ones(1)}, "Extra: 2.weight"),
        (prefixed("model.") | {"mean": torch.ones(1)}, "Extra: mean"),
        (GOOD | {"1.weight": torch.ones(10, 65)}, "1.weight is (10, 65), not (10, 64)"),
        (GOOD | {"1.weight": torch.ones(10, 64).char()}, "Quantised"),
        ({"fc.kernel": torch.ones(3)}, "Missing: 1.weight, 1.bias. Extra: fc.kernel"),
        (torch.ones(3), "no named weights"),
    ],
)
def test_files_that_are_refused(gccs_audit, content, message):
    torch.save(content, "weights.pth")
    done = gccs_audit("weights.pth", *FLAGS)
    assert done.status == 2 and message in done.text and not Path("ran").exists()


@pytest.mark.filterwarnings("ignore")
def test_other_mistakes(gccs_audit):
    torch.save(GOOD, "weights.pth")
    torch.jit.script(linear.build()).save("script.pt")
    Path("cut.pth").write_bytes(Path("weights.pth").read_bytes()[:900])
    Path("page.pth").write_text("<html>Not found</html>")
    Path("empty.pth").touch()
    for arguments, message in [
        (["weights.pth", "--dataset=test.npz"], "--model resnet18"),
        (["weights.pth", *FLAGS[:4]], "go together"),
        (["weights.pth", *FLAGS, "--mean", 125], "by 255"),
        (["script.pt", *FLAGS], "TorchScript"),
        (["cut.pth", *FLAGS], "truncated"),
        (["page.pth", *FLAGS], "page.pth is"),
        (["empty.pth", *FLAGS], "empty.pth is"),
        (["runs/absent.pth", *FLAGS], "no checkpoint file"),
    ]:
        done = gccs_audit(*arguments)
        assert done.status == 2 and message in done.text, done.text


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("resnet18", lambda: torchvision.models.resnet18(num_classes=12)),
        (
            "test_vit",
            lambda: timm.create_model("test_vit", num_classes=12, img_size=32, in_chans=1),
        ),
    ],
)
def test_the_file_decides_the_classes_and_channels(gccs_audit, name, make):
    model, x = make().eval(), torch.randint(256, (20, 1, 32, 32)) / 255
    y = model(x if name == "test_vit" else x.expand(-1, 3, -1, -1)).argmax(dim=1)
    np.savez("test.npz", x_test=x, y_test=y)
    torch.save(model.state_dict(), "weights.pt")
    done = gccs_audit("weights.pt", "--model", name, "--dataset=test.npz", "--eps=0")
    assert done.report["clean"] == 1 and done.report["labels"][0] in y


def test_torchvisions_weights_under_a_name_that_timm_has_too(gccs_audit):
    np.savez("test.npz", x_test=torch.rand(2, 3, 32, 32), y_test=[0, 1])
    torch.save(torchvision.models.efficientnet_b0(num_classes=3).state_dict(), "weights.pt")
    done = gccs_audit("weights.pt", "--model=efficientnet_b0", "--dataset=test.npz", "--eps=0")
    assert done.status == 0, done.text


def test_a_table_takes_the_same_and_leaves_a_checkpoint(digits):
    backwards = {key: value.flip(0) for key, value in GOOD.items()}
    torch.save({"model": prefixed("module.", backwards)}, "weights.pth")
    flags = ["--model=linear:build", "--mean", str(MEAN), "--std", str(STD), "--out=out"]
    flags += ["--defenses=none", "--checkpoint=weights.pth", "--classes=9,8,7,6,5,4,3,2,1,0"]
    assert main(["table", *flags, "--attack-images=60", "--jsma-images=5", "--curve-images=0"]) == 0
    (run,), (x, y) = results_in("out")["runs"], digits.test.sample(60).tensors()
    assert bits(run["outcomes"]["worst_case"]).tolist() == linear.survivors(x, y).tolist()
    model = gccs_bench.load(Path("out", run["checkpoint"]), backbone=linear.build())
    assert model.class_names == tuple("9876543210")
    assert accuracy(model, x, 9 - y) == accuracy(linear.trained(), x, y)


def test_a_network_that_checks_its_layers_versions(gccs_audit):
    np.savez("data.npz", x_test=torch.rand(4, 3, 32, 32), y_test=np.arange(4))
    torch.save(torchvision.models.mnasnet0_5(num_classes=4).state_dict(), "weights.pt")
    flags = ["--model=torchvision/mnasnet0_5", "--dataset=data.npz", "--eps=0"]
    done = gccs_audit("weights.pt", *flags)
    assert done.status == 0, done.text
