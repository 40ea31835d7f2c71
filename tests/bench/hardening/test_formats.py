"""The format that came in goes out, and each library's own loader gives the reported figures."""

import argparse
import json
import shutil
from pathlib import Path

import lightning
import numpy as np
import peft
import pytest
import safetensors.torch
import timm
import torch
import transformers
from safetensors import safe_open
from torch import nn

import gccs_bench
import linear
from gccs_bench.cli import main
from support import ROOT, accuracy, save_images

CLASSIFIERS = transformers.AutoModelForImageClassification
QUICK = ["--dataset=data.npz", "--eps=0.15", "--effort=quick"]
SHORT = [*QUICK, "--epochs=5", "--learning-rate=0.003", "--max-clean-drop=0.3", "--out=hard"]


@pytest.fixture
def sets(in_tmp, digits):
    """Three digits, in colour."""
    pairs = (
        split[split.labels < 3].sample(n).tensors()
        for split, n in ((digits.train, 240), (digits.test, 130))
    )
    train, test = ((x.repeat(1, 3, 1, 1), y) for x, y in pairs)
    np.savez("data.npz", x_train=train[0], y_train=train[1], x_test=test[0], y_test=test[1])
    return train, test


def fit(model, x, y):
    optimizer = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], 0.01)
    for _ in range(30):
        optimizer.zero_grad()
        z = model(2 * x - 1)
        nn.functional.cross_entropy(getattr(z, "logits", z), y).backward()
        optimizer.step()
    return model.eval()


def assert_is_reported(model, test, *flags):
    """Of a model that takes pixels from −1 to 1. `gccs audit` must agree too."""

    def predict(x):
        z = model.eval()(2 * x - 1)
        return getattr(z, "logits", z)

    before, after = (gccs_bench.load_audit(f"hard/{name}")[0] for name in ("before", "after"))
    x, y = (part[after.provenance.sources] for part in test)
    assert after.clean == pytest.approx(accuracy(predict, x, y))
    assert after.robust == pytest.approx(accuracy(predict, after.adversarial, y))
    assert after.robust > before.robust
    assert main(["audit", "hard", *QUICK, *flags, "--out=audit"]) == 0
    again = gccs_bench.load_audit("audit")[0]
    assert sorted(again.provenance.sources) == sorted(after.provenance.sources)
    assert again.clean == after.clean


def vit():
    config = transformers.ViTConfig(
        image_size=8,
        patch_size=4,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        id2label=dict(enumerate("012")),
    )
    return CLASSIFIERS.from_config(config)


def save_with_processor(model, folder):
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(size=8).save_pretrained(folder)


def test_a_hugging_face_folder(sets):
    save_with_processor(fit(vit(), *sets[0]), "given")
    assert main(["harden", "given", *SHORT]) == 0
    shutil.rmtree("given")
    model = CLASSIFIERS.from_pretrained("hard/model")
    assert transformers.AutoImageProcessor.from_pretrained("hard/model").size["height"] == 8
    assert_is_reported(model, sets[1])
    written = safetensors.torch.load_file("hard/weights.safetensors")
    torch.testing.assert_close(written, model.state_dict())


@pytest.mark.parametrize("options", [{}, {"use_dora": True, "bias": "all"}])
def test_an_adapter(sets, options):
    save_with_processor(fit(vit(), *sets[0]), "base")
    config = peft.LoraConfig(
        r=4, target_modules="all-linear", modules_to_save=["classifier"], **options
    )
    given = peft.get_peft_model(CLASSIFIERS.from_pretrained("base"), config)
    for name, weight in given.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(weight, std=0.01)
    given.save_pretrained("given")
    # An adapter has few weights, so it needs a higher learning rate to gain robustness this soon.
    assert main(["harden", "given", *SHORT, "--learning-rate=0.01"]) == 0
    model = peft.PeftModel.from_pretrained(CLASSIFIERS.from_pretrained("base"), "hard/model")
    assert_is_reported(model, sets[1])
    written = safetensors.torch.load_file("hard/weights.safetensors")
    torch.testing.assert_close(written, model.merge_and_unload().state_dict())


def test_a_timm_folder_and_a_second_hardening(sets):
    model = fit(timm.create_model("test_resnet", num_classes=3), *sets[0])
    steps = {"input_size": (3, 8, 8), "mean": [0.5] * 3, "std": [0.5] * 3, "crop_pct": 1}
    model.pretrained_cfg = model.pretrained_cfg | steps
    timm.models.save_for_hf(model, "given", safe_serialization=True)
    assert main(["harden", "given", *SHORT]) == 0
    assert_is_reported(timm.create_model("local-dir:hard/model", pretrained=True), sets[1])
    assert main(["harden", "hard", *SHORT, "--overwrite"]) == 2
    assert main(["harden", "hard", *SHORT, "--eps=0.3", "--epochs=10", "--out=again"]) == 0
    first, second = (
        json.loads(Path(name, "hardening.json").read_text()) for name in ("hard", "again")
    )
    assert second["validation"]["images"] < first["test"]["clean"]["images"]


class Lit(lightning.LightningModule):
    def __init__(self, classes):
        super().__init__()
        self.save_hyperparameters()
        self.net = timm.create_model("test_resnet", num_classes=classes)
        self.loss = nn.CrossEntropyLoss(torch.ones(classes))

    def forward(self, x):
        return self.net(x)


def test_a_lightning_checkpoint(sets):
    model = fit(Lit(3), *sets[0])
    checkpoint = {"state_dict": model.state_dict(), "hyper_parameters": dict(model.hparams)}
    torch.save(checkpoint | {"pytorch-lightning_version": lightning.__version__}, "last.ckpt")
    assert (
        main(["harden", "last.ckpt", "--model=test_resnet", "--mean=.5", "--std=.5", *SHORT]) == 0
    )
    hardened = Lit.load_from_checkpoint("hard/model/last.ckpt")
    assert_is_reported(hardened, sets[1])
    written = safetensors.torch.load_file("hard/weights.safetensors")
    torch.testing.assert_close(written, hardened.net.state_dict())


def test_a_training_checkpoint_keeps_all_else_that_it_holds(in_tmp, digits, gccs_audit):
    names = list("jihgfedcba")
    save_images("data/train", *digits.train.sample(300).tensors(), names)
    save_images("data/test", *digits.test.sample(100).tensors(), names)
    weights = {
        f"module.{k}": v.half() for k, v in linear.for_normalised_input().state_dict().items()
    }
    others = {"mean": [linear.MEAN], "std": [linear.STD], "classes": names, "best": np.float64(0.5)}
    others["args"] = argparse.Namespace(data=Path("a/b"), weights=np.arange(3))
    torch.save({"model": weights, "model_ema": dict(weights), **others}, "w.pth")
    flags = ["--dataset=data", "--model=linear:build"]
    assert main(["harden", "w.pth", *SHORT, *flags, "--learning-rate=0.02"]) == 0

    allowed = [argparse.Namespace, type(Path()), np.ndarray, np.dtype, np._core.multiarray.scalar]
    allowed += [np._core.multiarray._reconstruct, np.dtypes.Float64DType, np.dtypes.Int64DType]
    with torch.serialization.safe_globals(allowed):
        written = torch.load("hard/model/w.pth", weights_only=True)
    assert repr({key: written[key] for key in others}) == repr(others)
    bare = safetensors.torch.load_file("hard/weights.safetensors")
    for place in ("model", "model_ema"):
        torch.testing.assert_close(
            written[place], {f"module.{k}": v.half() for k, v in bare.items()}
        )

    assert "--model linear:build" in gccs_audit("hard", "--dataset=data").text
    shutil.copy("hard/weights.safetensors", "moved.safetensors")
    after = gccs_bench.load_audit("hard/after")[0]
    for target in ("hard", "hard/model/w.pth", "moved.safetensors"):
        done = gccs_audit(target, *flags, "--eps=0")
        assert (done.report["clean"], len(done.report["labels"])) == (
            after.clean,
            len(after.labels),
        )

    Path("hard/model/notes.txt").write_text("mine")
    assert main(["harden", "linear:trained", *SHORT, "--dataset=digits", "--overwrite"]) == 0
    assert [path.name for path in Path("hard/model").iterdir()] == ["notes.txt"]
    assert Path("hard/earlier/1/model/w.pth").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "Left out 30 images"),
        ({"model": "../other.pth"}, "damaged"),
        ({"network": "os:abort"}, "never imports code"),
        ({"format_version": 99}, "newer"),
    ],
)
def test_stored_weights_open_and_name_nothing_to_run(change, message, gccs_audit):
    """They were trained on the first 30 images, under a normalisation."""
    stored = ROOT / "tests/data/hardened-1.safetensors"
    with safe_open(stored, framework="pt") as file:
        record = json.loads(file.metadata()["gccs_hardening"]) | change
    Path("hard").mkdir()
    metadata = {"gccs_hardening": json.dumps(record)}
    safetensors.torch.save_file(
        safetensors.torch.load_file(stored), "hard/weights.safetensors", metadata
    )
    save_images("data", linear.X, linear.Y)
    flags = [] if change else ["--model=linear:build"]
    done = gccs_audit("hard", "--dataset=data", "--eps=0", *flags)
    assert message in done.text and done.status == (2 if change else 0)
    assert change or ("mean 0.3, std 0.4" in done.text and done.report["clean"] > 0.7)
