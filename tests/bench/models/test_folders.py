"""Folders as timm, PEFT and transformers write them."""

import json
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import safetensors.torch
import timm
import torch
import transformers
from PIL import Image
from torch import nn

from gccs_bench.cli import main
from gccs_bench.models.files import ModelOptions
from gccs_bench.models.sources import load_source
from support import bits, results_in

X = torch.rand(6, 3, 32, 32, generator=torch.Generator().manual_seed(0))
CLASSIFIERS = transformers.AutoModelForImageClassification

pytestmark = pytest.mark.usefixtures("in_tmp")


def opened(target="tuned", network=None):
    return load_source(target, ModelOptions(network), (3, 32, 32), 3)


@torch.no_grad()
def assert_same(source, model):
    ours, theirs = source.network.eval()(X), model.eval()(X)
    ours, theirs = (getattr(one, "logits", one) for one in (ours, theirs))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def edit_weights(path, change):
    weights = safetensors.torch.load(Path(path).read_bytes())
    change(weights)
    safetensors.torch.save_file(weights, path, {"format": "pt"})


class MakesFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def timm_folder(name="test_resnet", labels=("c", "a", "b"), folder="tuned", **arguments):
    model = timm.create_model(name, num_classes=3, **arguments).eval()
    Path(folder).mkdir()
    safetensors.torch.save_file(model.state_dict(), f"{folder}/model.safetensors")
    steps = {"input_size": [3, 32, 32], "mean": [0.1, 0.2, 0.3], "std": [0.5] * 3, "crop_pct": 1}
    config = {"architecture": name, "num_classes": 3, "label_names": labels}
    config |= {"model_args": arguments, "pretrained_cfg": model.pretrained_cfg | steps}
    Path(folder, "config.json").write_text(json.dumps(config))
    return model


@pytest.mark.parametrize(
    ("target", "labels"),
    [("tuned", ["c", "a", "b"]), ("local-dir:tuned", {"1": "a", "2": "b", "0": "c"})],
)
def test_a_timm_folder(gccs_audit, target, labels):
    timm_folder(labels=labels, global_pool="max", act_layer="gelu")
    theirs = timm.create_model("local-dir:tuned", pretrained=True).eval()
    assert_same(opened(target), theirs)
    y = theirs((X - torch.tensor([0.1, 0.2, 0.3])[:, None, None]) / 0.5).argmax(dim=1)
    np.savez("data.npz", x_test=X, y_test=np.array(list("cab"))[y])
    done = gccs_audit(target, "--dataset=data.npz", "--eps=0")
    assert done.report["clean"] == 1 and "mean 0.1 0.2 0.3" in done.text


def test_timm_renames_the_keys_of_an_older_layout():
    timm_folder("test_vit")

    def flatten(weights):
        weights["patch_embed.proj.weight"] = weights["patch_embed.proj.weight"].flatten(1)
        weights["pre_logits.fc.bias"] = torch.zeros(1)

    edit_weights("tuned/model.safetensors", flatten)
    assert_same(opened(), timm.create_model("local-dir:tuned", pretrained=True))


def test_a_timm_folder_that_timm_would_leave_partly_random():
    timm_folder("dla46_c")
    edit_weights("tuned/model.safetensors", lambda weights: weights.pop("fc.weight"))
    with pytest.raises(ValueError, match=r"Missing: fc\.weight.*config\.json"):
        opened()


def test_a_pooling_that_timm_would_ignore():
    timm_folder()
    edit_json("tuned/config.json", global_pool="max")
    with pytest.raises(ValueError, match="model_args"):
        opened()


def base_folder(classifiers=CLASSIFIERS):
    config = transformers.ViTConfig(
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=16,
        image_size=32,
        patch_size=8,
        id2label=dict(enumerate("vwxyz")),
    )
    classifiers.from_config(config).save_pretrained("base")
    transformers.ViTImageProcessor(size=32, image_mean=[0.25] * 3).save_pretrained("base")


def adapter_folder(base=None, **options):
    if base is None:
        base = CLASSIFIERS.from_pretrained("base", num_labels=3, ignore_mismatched_sizes=True)
    options = {"target_modules": "all-linear", "modules_to_save": ["classifier"]} | options
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, **options))
    for weight in model.parameters():
        if weight.requires_grad:
            nn.init.normal_(weight, std=0.3)
    model.save_pretrained("tuned")
    return model


@pytest.mark.parametrize("classifiers", [CLASSIFIERS, transformers.AutoModel])
@pytest.mark.parametrize(
    "options", [{}, {"bias": "all"}, {"use_dora": True}, {"init_lora_weights": "pissa"}]
)
def test_an_adapter_with_a_new_head(classifiers, options):
    base_folder(classifiers)
    model = adapter_folder(**options)
    assert_same(source := opened(), model)
    assert source.own.statistics[0] == pytest.approx([0.25] * 3) and not source.class_names


def test_an_adapter_without_pefts_second_copy_of_a_bias():
    base_folder()
    model = adapter_folder(bias="all")
    second_copy = "base_model.model.classifier.modules_to_save.bias"
    edit_weights("tuned/adapter_model.safetensors", lambda weights: weights.pop(second_copy))
    assert_same(opened(), model)


def test_an_adapters_own_processor_and_classes_come_first(gccs_audit):
    base_folder()
    model = adapter_folder().eval()
    model.config.id2label = dict(enumerate("cab"))
    model.config.save_pretrained("tuned")
    transformers.ViTImageProcessor(size=32, image_mean=[0.75] * 3).save_pretrained("tuned")
    y = model((X - 0.75) / 0.5).logits.argmax(dim=1)
    np.savez("data.npz", x_test=X, y_test=np.array(list("cab"))[y])
    done = gccs_audit("tuned", "--dataset=data.npz", "--eps=0")
    assert done.report["clean"] == 1 and "mean 0.75" in done.text and "by name" in done.text


def test_a_models_own_resizing_can_be_sent_to_a_spawned_process():
    base_folder()
    timm_folder()
    picture = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype="uint8")
    )
    for folder in ("base", "tuned"):
        resizing = opened(folder).own.resizing
        sent = pickle.loads(pickle.dumps(resizing))
        assert torch.equal(sent.function(picture), resizing.function(picture))


def test_a_table_takes_an_adapter():
    base_folder()
    model = adapter_folder().eval()
    y = model((X - 0.25) / 0.5).logits.argmax(dim=1)
    np.savez("data.npz", x_train=X.flip(2), y_train=np.arange(6) % 3, x_test=X, y_test=y)
    flags = ["--defenses=none", "--checkpoint=tuned", "--dataset=data.npz", "--out=out"]
    flags += ["--eps=0.001", "--attack-images=6", "--jsma-images=1", "--curve-images=0"]
    assert main(["table", *flags, "--effort=quick"]) == 0
    (run,) = results_in("out")["runs"]
    assert bits(run["outcomes"]["clean"]).all()


def test_a_base_that_has_moved():
    base_folder()
    model = adapter_folder()
    shutil.move("base", "moved")
    with pytest.raises(ValueError, match=r"not at base.*--model"):
        opened(network="small")
    assert_same(opened(network="moved"), model)


def test_an_adapter_on_a_timm_model():
    base = timm_folder(folder="base")
    base.reset_classifier(4)
    model = adapter_folder(base, target_modules=r"layer.*conv\d", modules_to_save=["fc"])
    with pytest.raises(ValueError, match="--model"):
        opened(network="test_resnet")
    assert_same(source := opened(network="base"), model)
    assert not source.class_names


def test_an_adapter_whose_head_was_not_saved():
    base_folder(transformers.AutoModel)
    adapter_folder(modules_to_save=None)
    with pytest.raises(ValueError, match=r"classifier.*modules_to_save"):
        opened()


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: weights.pop(next(key for key in weights if "lora_B" in key)),
        lambda weights: weights.update({"base_model.model.head.weight": torch.ones(2, 2)}),
    ],
)
def test_an_adapter_that_does_not_fit(change):
    base_folder()
    adapter_folder()
    edit_weights("tuned/adapter_model.safetensors", change)
    with pytest.raises(ValueError, match="does not fit"):
        opened()


OLD_NAMES = {
    "vit.layers.": "vit.encoder.layer.",
    "q_proj": "attention.query",
    "v_proj": "attention.value",
    "o_proj": "output.dense",
    "mlp.fc2": "output.dense",
}


def as_transformers_4_named_it(weights):
    for key in list(weights):
        old = key
        for ours, theirs in OLD_NAMES.items():
            old = old.replace(ours, theirs)
        weights[old] = weights.pop(key)


@pytest.mark.parametrize(
    ("options", "old_options"),
    [
        ({"target_modules": ["q_proj", "v_proj"]}, {"target_modules": ["query", "value"]}),
        (
            {"target_modules": ["o_proj", "fc2"], "use_dora": True, "bias": "lora_only"},
            {"target_modules": r".*output\.dense"},
        ),
        (
            {"target_modules": ["q_proj", "v_proj"], "alpha_pattern": {"v_proj": 1}},
            {"target_modules": ["query", "value"], "alpha_pattern": {"value": 1}},
        ),
    ],
)
def test_an_adapter_from_transformers_4(options, old_options):
    base_folder()
    model = adapter_folder(**options)
    edit_weights("tuned/adapter_model.safetensors", as_transformers_4_named_it)
    edit_json("tuned/adapter_config.json", **old_options)
    assert_same(opened(), model)


def test_a_hugging_face_folder_with_layers_that_its_config_lacks():
    base_folder()
    edit_weights("base/model.safetensors", lambda one: one.update(total_ops=torch.ones(1)))
    assert "total_ops" in opened("base").notes[0]
    edit_json("base/config.json", num_hidden_layers=1)
    with pytest.raises(ValueError, match="module:function"):
        opened("base")


@pytest.mark.parametrize(
    ("make", "file", "pickled"),
    [
        (timm_folder, "tuned/model.safetensors", "tuned/pytorch_model.bin"),
        (adapter_folder, "tuned/adapter_model.safetensors", "tuned/adapter_model.bin"),
        (adapter_folder, "base/model.safetensors", "base/pytorch_model.bin"),
    ],
)
def test_no_folder_is_unpickled(make, file, pickled):
    base_folder()
    make()
    Path(file).unlink()
    torch.save({"weight": MakesFolder()}, pickled)
    with pytest.raises(ValueError):
        opened()
    assert not Path("ran").exists()


def test_no_code_that_an_adapter_names_is_imported(monkeypatch, in_tmp):
    base_folder()
    model = adapter_folder()
    monkeypatch.syspath_prepend(in_tmp)
    for path in ("planted.py", "base/planted.py"):
        Path(path).write_text("import os\nos.mkdir('ran')\n")
    classes = ("AutoConfig", "AutoModelForImageClassification")
    edit_json("base/config.json", auto_map=dict.fromkeys(classes, "planted.Net"))
    mapping = {"parent_library": "planted", "base_model_class": "Net"}
    edit_json("tuned/adapter_config.json", auto_mapping=mapping)
    assert_same(opened(), model)
    for changes in (
        {"base_model_name_or_path": "planted:build"},
        {
            "base_model_name_or_path": "base",
            "megatron_config": {"a": 1},
            "megatron_core": "planted",
        },
    ):
        edit_json("tuned/adapter_config.json", **changes)
        with pytest.raises(ValueError):
            opened()
    assert not Path("ran").exists()
