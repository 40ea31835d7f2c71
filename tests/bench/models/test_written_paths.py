"""A model that hardening writes holds no absolute path, and still opens."""

import argparse
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

import gccs_bench
import linear
from gccs_bench.data.image_record import ImageRecord
from gccs_bench.data.loading import load_dataset
from gccs_bench.models.files import ModelOptions
from gccs_bench.models.opening import open_model
from gccs_bench.models.writing import write_hardened

X = torch.rand(6, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def written(target, data, folder, network=None):
    opened = open_model(target, ModelOptions(network), data, torch.device("cpu"))
    source, nothing = opened.source, ImageRecord(frozenset())
    folder.mkdir(parents=True)
    write_hardened(opened, (source.unmerged or (lambda: source.network))(), folder, *[nothing] * 2)
    return opened


def assert_no_file_holds(path, folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert files and not [file for file in files if path.name.encode() in file.read_bytes()]


def save_base(folder):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_labels": 3}
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_hidden_layers=1, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size=8).save_pretrained(folder)


@pytest.mark.parametrize("is_named_by_flag", [False, True])
def test_an_adapter(tmp_path, is_named_by_flag):
    base, adapter, out = tmp_path / "models/base", tmp_path / "adapter", tmp_path / "runs/hard"
    save_base(base)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    network = transformers.AutoModelForImageClassification.from_pretrained(base)
    peft.get_peft_model(network, config).save_pretrained(adapter)
    np.savez(tmp_path / "data.npz", x_test=X, y_test=np.arange(6) % 3)
    data = load_dataset(str(tmp_path / "data.npz"), purpose="audit")
    opened = written(str(adapter), data, out, str(base) if is_named_by_flag else None)

    assert_no_file_holds(tmp_path, out)
    torch.testing.assert_close(gccs_bench.load(out)(X), opened.model.eval()(X).logits)
    shutil.move(base, tmp_path / "moved")
    with pytest.raises(ValueError, match=r"not at ./models/base.*--model"):
        gccs_bench.load(out)
    save_base(base)
    with pytest.raises(ValueError, match="is not the base model"):
        gccs_bench.load(out)
    gccs_bench.load(out, model=str(tmp_path / "moved"))


def test_a_training_checkpoint(in_tmp, digits):
    classes = [f"/m/0{digit}" for digit in range(10)]
    args = argparse.Namespace(data=in_tmp / "images", output=str(in_tmp / "runs"), log=Path("a/b"))
    best = {"best_k_models": {str(in_tmp / "epoch=3.ckpt"): 0.5}, "labels": {"classes": classes}}
    torch.save({"model": linear.trained().state_dict(), "args": args, **best}, "last.pth")
    written("last.pth", digits, Path("hard"), "linear:build")

    assert_no_file_holds(in_tmp, Path("hard"))
    with torch.serialization.safe_globals([argparse.Namespace, type(Path())]):
        content = torch.load("hard/model/last.pth", weights_only=True)
    assert vars(content["args"]) == {"data": Path("images"), "output": "runs", "log": Path("a/b")}
    assert content["best_k_models"] == {"epoch=3.ckpt": 0.5}
    assert content["labels"]["classes"] == classes
