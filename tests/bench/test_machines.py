"""Machines unlike this one: with many cores, little memory, spawned processes, or only a log."""

import gc
import itertools
import multiprocessing
import os
import pickle
import re
import weakref

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torchvision.models import ResNet18_Weights

from gccs_bench.cli import main
from gccs_bench.data import feed, image_files
from gccs_bench.data.feed import Feed
from gccs_bench.data.loading import dataset_in_memory, load_dataset
from gccs_bench.options.sections import Schedule, Training
from gccs_bench.rendering import progress
from gccs_bench.rendering.progress import showing_progress, track
from gccs_bench.training import augmentation
from gccs_bench.training.augmentation import augment
from gccs_bench.training.loop import measure_batch_norm, train
from gccs_bench.training.step import Replica
from gccs_bench.training.trainer import Trainer
from gccs_plugin._support.pipelines import own_preprocessing, torchvision_preprocessing
from processes import python
from support import ROOT, save_images, tiny_network

CPU = torch.device("cpu")
NETWORK = """
import torch
from torch import nn

calls = []

class Room(nn.Module):
    def forward(self, x):
        calls.append(len(x))
        if len(x) > {room}:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return x

def build():
    layers = nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10)
    return nn.Sequential(Room(), nn.Flatten(), *layers)
"""


def plain_loss(model, x, y):
    return nn.functional.cross_entropy(model(x), y)


def commands_with(module, batch_size):
    shared = f"--dataset digits --model {module}:build --device cpu {batch_size}"
    training, attacks = "--epochs 2 --train-images 300", "--attack-images 80 --effort quick"
    return [
        f"train {shared} {training} --defense cross-entropy --best-robust-epoch --solved-head "
        "--weight-averaging 0.1 --out model.safetensors",
        f"audit model.safetensors {shared} {attacks}",
        f"harden model.safetensors {shared} {training} {attacks} --max-clean-drop 1 --out hard",
        f"table {shared} {training} {attacks} --defenses gccs --tuning always --tune decay "
        "--decay-factors 8 --trial-repeats 1 --attacks pgd --curve-images 20",
    ]


@pytest.mark.usefixtures("short_search")
def test_no_command_gives_the_network_more_images_than_the_batch_size(in_tmp, monkeypatch):
    (in_tmp / "roomy.py").write_text(NETWORK.format(room=10**6))
    monkeypatch.syspath_prepend(in_tmp)
    calls = __import__("roomy").calls
    for command in commands_with("roomy", "--batch-size 16"):
        calls.clear()
        assert main(command.split()) in (0, command.startswith("harden"))
        assert 8 < max(calls) <= 16, command


@pytest.mark.usefixtures("short_search")
def test_all_but_training_halves_its_batches_when_memory_runs_out(in_tmp, capsys):
    (in_tmp / "cramped.py").write_text(NETWORK.format(room=64))  # The batch size for digits.
    for command in commands_with("cramped", ""):
        assert main(command.split()) in (0, command.startswith("harden")), capsys.readouterr().err


def test_the_advice_on_memory_helps(in_tmp, capsys):
    (in_tmp / "little.py").write_text(NETWORK.format(room=16))
    command = ["train", "--model=little:build", "--epochs=1", "--out=model.safetensors"]
    assert main(command) == 2
    assert "Lower --batch-size" in capsys.readouterr().err
    assert main([*command, "--batch-size=16"]) == 0


def test_batch_norm_can_be_measured_again_after_an_error():
    model, x = tiny_network().eval(), torch.rand(8, 1, 8, 8)
    with pytest.raises(RuntimeError):
        measure_batch_norm(model, [x, torch.rand(8, 2, 8, 8)])
    measure_batch_norm(model, [x])
    assert not model.training and model[1].momentum == 0.1
    torch.testing.assert_close(model[1].running_mean, model[0](x).mean(dim=(0, 2, 3)))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("fails", [False, True])
def test_a_run_is_freed_when_it_ends(digits, tmp_path, monkeypatch, request, fails):
    monkeypatch.setattr(image_files, "MOST_CACHED_BYTES", 0)
    save_images(tmp_path, *digits.train.sample(80).tensors())
    split, decoders = load_dataset(str(tmp_path)).train, min(os.cpu_count() + 2, 10)
    train(tiny_network(), plain_loss, split, Schedule(epochs=1), 0)  # First imports leave cycles.
    model, before, running = tiny_network(), set(multiprocessing.active_children()), []

    def loss(model, x, y):
        running.append(len(set(multiprocessing.active_children()) - before))
        return plain_loss(model, x, y) / (1 // (not fails))

    gc.disable()
    request.addfinalizer(gc.enable)
    try:
        train(model, loss, split, Schedule(epochs=2), 0, replica=Replica(decoders=decoders))
    except ZeroDivisionError:  # Its traceback still holds the run.
        assert set(multiprocessing.active_children()) == before
    assert set(running) == {decoders} and set(multiprocessing.active_children()) == before
    alive = weakref.ref(model)
    del model
    assert alive() is None


def test_training_decodes_each_file_once_and_threads_change_nothing(digits, tmp_path, monkeypatch):
    save_images(tmp_path, *digits.train.sample(60).tensors())
    alone, decode, decoded = (
        load_dataset(str(tmp_path), image_size=(12, 12)),
        image_files.decode,
        [],
    )
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    data = load_dataset(str(tmp_path), image_size=(12, 12))
    assert data.fingerprint == alone.fingerprint
    monkeypatch.setattr(
        image_files, "decode", lambda *given: decoded.append(given) or decode(*given)
    )
    model = nn.Sequential(nn.Flatten(), nn.Linear(144, 10))
    train(model, plain_loss, data.train, Schedule(epochs=2), 0)
    cached = data.train.tensors()[0]
    assert not decoded
    assert pickle.loads(pickle.dumps(data.train)).tensors()[0].equal(cached) and decoded


@pytest.mark.parametrize("kind", ["crop", "crop-flip", "reflect-flip"])
def test_large_images_as_bytes_get_the_crops_of_small_ones(kind, monkeypatch):
    x = torch.randint(256, (40, 64, 72, 3), dtype=torch.uint8).permute(0, 3, 1, 2)
    sliced = augment(x, kind, torch.Generator().manual_seed(0))
    monkeypatch.setattr(augmentation, "_LEAST_SLICED", 10**9)
    assert sliced.equal(augment(x / 255, kind, torch.Generator().manual_seed(0)))


def test_a_models_own_resizing_can_be_sent_to_a_spawned_process():
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 50, 3), dtype="uint8"))
    of_timm = own_preprocessing(timm.create_model("test_resnet"))
    for steps in (of_timm, torchvision_preprocessing(ResNet18_Weights.DEFAULT)):
        sent = pickle.loads(pickle.dumps(steps.resizing))
        assert sent.function(image).equal(steps.resizing.function(image))


def test_a_data_set_that_cannot_be_pickled_is_named_where_workers_are_spawned(digits, monkeypatch):
    class Local(torch.utils.data.TensorDataset):
        pass

    sets = {"train": Local(*digits.train[:30].tensors()), "test": Local(*digits.test[:9].tensors())}
    monkeypatch.setattr(feed, "_forks", lambda: False)
    with pytest.raises(ValueError, match="--workers 0"):
        next(Feed(dataset_in_memory(sets).train, CPU, 1).batches([torch.arange(2)]))


@pytest.mark.slow
def test_all_five_commands_work_where_processes_are_spawned(digits, in_tmp):
    for name, split in (("train", digits.train[:120]), ("test", digits.test[:100])):
        x, y = split.tensors()
        save_images(in_tmp / "images" / name, x.expand(-1, 3, -1, -1), y)
    network = timm.create_model("test_resnet", num_classes=10)
    network.pretrained_cfg |= {"input_size": (3, 32, 32), "test_input_size": (3, 32, 32)}
    timm.models.save_for_hf(network, "timm-model", safe_serialization=True)
    python(ROOT / "tests/spawned_commands.py")
    assert (in_tmp / "hardened/report.html").exists() and (in_tmp / "table/table.md").exists()


def test_a_log_gets_the_time_left_of_every_running_stage(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    with showing_progress():
        for _, __ in ((a, b) for a in track(range(2), "Rows") for b in track(range(4), "Steps")):
            now[0] += 10
    assert capsys.readouterr().err.splitlines() == [
        "Rows (0% done); Steps, about 0:00:20 left (50% done).",
        "Rows (0% done).",
        "Rows, about 0:00:20 left (50% done); Steps, about 0:00:20 left (50% done).",
        "Rows (50% done).",
    ]


def test_a_log_gets_no_line_about_a_stage_that_takes_a_moment(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    with showing_progress():
        now[0] += 60
        for _ in track(range(2), "Scoring"):
            now[0] += 1
    assert not capsys.readouterr().err


def test_training_logs_the_time_left_of_the_whole_run(digits, monkeypatch, capsys):
    seconds = itertools.count()
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(seconds)}))
    with showing_progress():
        train(tiny_network(), plain_loss, digits.train, Schedule(epochs=4), 0)
    shares = re.findall(r"Training, about 0:\d\d:\d\d left \((\d+)%", capsys.readouterr().err)
    assert len(shares) > 3 and list(map(int, shares)) == sorted(set(map(int, shares)))


@pytest.mark.parametrize(("precision", "expected"), [("fp32", "ieee"), ("bf16", "tf32")])
def test_fp32_turns_tf32_off_in_both_passes(digits, precision, expected):
    seen = set()

    def note(z):
        seen.add(torch.backends.cudnn.conv.fp32_precision)
        return z

    def loss(model, x, y):
        z = note(model(x))
        z.register_hook(note)
        return nn.functional.cross_entropy(z, y)

    train(tiny_network(), loss, digits.train[:8], Schedule(epochs=1, precision=precision), 0)
    assert seen == {expected} and torch.backends.cudnn.conv.fp32_precision == "tf32"


def test_no_more_images_are_held_out_than_are_attacked(digits, monkeypatch):
    monkeypatch.setattr("gccs_bench.training.trainer._MOST_ATTACKED", 50)
    setup = Training(best_epoch=True, best_robust_epoch=True)
    images, validation = Trainer(digits, setup, CPU).splits()
    assert len(validation) == 50 and len(images) == len(digits.train) - 50
