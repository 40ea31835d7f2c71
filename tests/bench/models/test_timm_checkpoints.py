"""A checkpoint of timm's train.py opens with the network and preprocessing of its validation."""

import argparse
from pathlib import Path

import pytest
import timm
import torch
from PIL import Image
from timm.data import ImageDataset, create_transform, resolve_data_config
from timm.optim import create_optimizer_v2
from timm.utils import CheckpointSaver
from torch import nn
from torch.utils.data import DataLoader

import gccs_bench
import gccs_plugin
from gccs_bench.data.image_record import ImageRecord
from gccs_bench.data.loading import load_dataset
from gccs_bench.models.files import ModelOptions
from gccs_bench.models.opening import open_model
from gccs_bench.models.writing import write_hardened
from support import save_images

pytestmark = pytest.mark.usefixtures("in_tmp")

DEFAULTS = {"model": "test_resnet", "interpolation": "", "model_kwargs": {}, "img_size": 32}
DEFAULTS |= dict.fromkeys(["mean", "std", "crop_pct", "input_size", "in_chans", "gp", "bn_eps"])


def save_run(model, /, **settings):
    args = argparse.Namespace(**DEFAULTS | settings)
    saver = CheckpointSaver(model, torch.optim.SGD(model.parameters(), 0.1), args=args)
    saver.save_checkpoint(0, metric=1)
    return create_transform(**resolve_data_config(vars(args), model=model))


@torch.no_grad()
def label_photographs(model, transform, mode):
    """Save 24 photographs under the classes that timm's own validation predicts for them."""
    coarse = torch.randint(256, (24, 3, 4, 3), dtype=torch.uint8).numpy()
    pictures = [Image.fromarray(one).resize((60, 44)).convert(mode) for one in coarse]
    x = torch.stack([transform(picture) for picture in pictures])
    model.eval().get_classifier().weight *= 1 / model(x).std(dim=0)[:, None]
    model.get_classifier().bias -= model(x).mean(dim=0)
    for number, (picture, label) in enumerate(zip(pictures, model(x).argmax(dim=1), strict=True)):
        Path(f"data/{label}").mkdir(parents=True, exist_ok=True)
        picture.save(f"data/{label}/{number}.png")


RUNS = {
    "defaults": ({}, {}),
    "a mean without a std": ({"mean": [0.2], "crop_pct": 0.7, "interpolation": "bilinear"}, {}),
    "pooling": ({"gp": "max"}, {"global_pool": "max"}),
    "activation": ({"model_kwargs": {"act_layer": "tanh"}}, {"act_layer": "tanh"}),
    "grey": ({"input_size": [1, 24, 32], "mean": [0.3], "std": [0.2]}, {"in_chans": 1}),
    "transformer": ({"model": "test_vit", "model_kwargs": {"img_size": 32}}, {"img_size": 32}),
}


def assert_is_audited_as_validated(gccs_audit, model, settings, *flags):
    mode = "L" if "input_size" in settings else "RGB"
    label_photographs(model, save_run(model, **settings), mode)
    save_run(model, **settings)
    done = gccs_audit("last.pth.tar", "--dataset=data", "--eps=0", *flags)
    assert done.status == 0, done.text
    assert done.report["clean"] == 1 and len(set(done.report["labels"])) > 2


@pytest.mark.parametrize("run", RUNS)
def test_the_audit_predicts_what_timms_validation_does(gccs_audit, run):
    settings, arguments = RUNS[run]
    model = timm.create_model(settings.get("model", "test_resnet"), num_classes=5, **arguments)
    assert_is_audited_as_validated(gccs_audit, model, settings)


@pytest.mark.parametrize(
    ("normalize", "settings"),
    [(None, {}), (False, {}), ((0.4, 0.3), {"mean": [0.5], "std": [0.25]})],
    ids=["the network's own", "none", "twice"],
)
def test_a_wrapped_model(gccs_audit, normalize, settings):
    model = gccs_plugin.wrap(timm.create_model("test_resnet"), 5, normalize=normalize)
    assert_is_audited_as_validated(gccs_audit, model, settings, "--model=test_resnet")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_kwargs": {"checkpoint_path": "other.pth"}}, "checkpoint_path"),
        ({"model": "os:abort"}, "not their network"),
        ({"model": "local-dir:elsewhere"}, "not their network"),
        ({"crop_pct": 1e-4}, "limit"),
    ],
)
def test_the_arguments_cannot_reach_beyond_the_file(settings, message):
    save_run(timm.create_model("test_resnet", num_classes=5), **settings)
    with pytest.raises(ValueError, match=message):
        gccs_bench.load("last.pth.tar")


@pytest.mark.parametrize("run", ["a mean without a std", "pooling"])
def test_a_hardened_copy_opens_as_the_run_did(gccs_audit, run):
    settings, arguments = RUNS[run]
    model = timm.create_model("test_resnet", num_classes=5, **arguments)
    assert_is_audited_as_validated(gccs_audit, model, settings)
    data, nothing = load_dataset("data", purpose="audit"), ImageRecord(frozenset())
    opened = open_model("last.pth.tar", ModelOptions(), data, torch.device("cpu"))
    Path("hard").mkdir()
    write_hardened(opened, opened.source.network, Path("hard"), nothing, nothing)
    done = gccs_audit("hard", "--dataset=data", "--eps=0")
    assert done.status == 0 and done.report["clean"] == 1, done.text
    assert gccs_bench.load("hard").input_shape == (3, 32, 32)


def test_a_wrapped_model_trains_and_resumes_in_timms_task(gccs_audit, digits):
    """These are the steps of train.py, with the two lines that docs/drop-in.md adds."""
    tasks = pytest.importorskip("timm.task")
    for name, split in (("train", digits.train[:600]), ("val", digits.test[:100])):
        x, y = split.tensors()
        save_images(name, x.expand(-1, 3, -1, -1), y)
    args = argparse.Namespace(**DEFAULTS | {"crop_pct": 1.0})

    def new_task():
        model = gccs_plugin.wrap(timm.create_model(args.model, num_classes=10), num_classes=10)
        task = tasks.ClassificationTask(model, nn.CrossEntropyLoss())
        task.criterion = gccs_plugin.GCCSLoss(label_smoothing=0.1)
        task.setup_ema(decay=0.5)
        return model, task, create_optimizer_v2(model, "adamw", lr=0.01)

    def batches(name):
        config = resolve_data_config(vars(args), model=model)
        images = ImageDataset(name, transform=create_transform(**config))
        return list(DataLoader(images, batch_size=50, shuffle=True))

    model, task, optimizer = new_task()
    for x, y in batches("train") * 5:
        optimizer.zero_grad()
        task(x, y)["loss"].backward()
        optimizer.step()
        task.update_ema()
    CheckpointSaver(model, optimizer, args=args, task=task).save_checkpoint(0, metric=1)

    resumed, task, optimizer = new_task()
    assert tasks.resume_task_checkpoint(task, "last.pth.tar", optimizer) == 1
    correct = sum((resumed.eval()(x).argmax(dim=1) == y).sum().item() for x, y in batches("val"))
    assert correct > 80
    done = gccs_audit("last.pth.tar", "--dataset=val", "--eps=0")
    assert done.status == 0, done.text
    assert done.report["clean"] == pytest.approx(correct / 100)
