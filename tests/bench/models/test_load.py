"""`gccs_bench.load` opens what a command opens, and a command reads a model's file once."""

import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from torch import nn

import gccs_bench
import gccs_plugin
import linear
from linear import MEAN, STD, X, Y
from support import ROOT, accuracy, save_images

pytestmark = pytest.mark.usefixtures("in_tmp")


def test_a_timm_folder():
    network = timm.create_model("test_resnet", num_classes=3).eval()
    network.pretrained_cfg |= {"input_size": (3, 32, 32), "mean": [0.25] * 3, "std": [0.5] * 3}
    labels = {"label_names": ["c", "a", "b"]}
    timm.models.save_for_hf(network, "tuned", labels, safe_serialization=True)
    x, state = torch.rand(2, 3, 32, 32), torch.get_rng_state()
    model = gccs_bench.load("tuned")
    assert torch.equal(state, torch.get_rng_state())
    assert (model.class_names, model.input_shape) == (("c", "a", "b"), (3, 32, 32))
    torch.testing.assert_close(model(x), network((x - 0.25) / 0.5))


def test_a_file_of_weights_and_a_function():
    weights = linear.for_normalised_input().state_dict()
    torch.save({"model": weights, "mean": [MEAN], "std": [STD]}, "weights.pth")
    model = gccs_bench.load("weights.pth", model="linear:build")
    torch.testing.assert_close(model(X), linear.trained()(X), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(gccs_bench.load("linear:trained")(X), linear.trained()(X))
    with pytest.raises(ValueError, match="model='resnet18'"):
        gccs_bench.load("weights.pth", backbone=linear.build())
    with pytest.raises(FileNotFoundError):
        gccs_bench.load(Path("runs/absent"))


def hardened_folder():
    Path("hard").mkdir()
    stored = ROOT / "tests/data/hardened-1.safetensors"
    Path("hard/weights.safetensors").write_bytes(stored.read_bytes())
    return "hard"


def test_the_folder_of_a_hardening():
    network = linear.build()
    network.load_state_dict(safetensors.torch.load_file(f"{hardened_folder()}/weights.safetensors"))
    model = gccs_bench.load("hard", model="linear:build")
    torch.testing.assert_close(model(X), network((X - 0.3) / 0.4))
    assert model.normalization_is_stated and model.class_names == tuple("0123456789")


def saved_checkpoint():
    gccs_plugin.save(gccs_plugin.wrap(linear.trained(), 10), "model.safetensors")
    return "model.safetensors"


def saved_weights():
    torch.save(linear.trained().state_dict(), "weights.pth")
    return "weights.pth"


@pytest.fixture(scope="module")
def opened_files():
    """Count what Python opens. An audit hook cannot be removed, so one serves all the tests."""
    counts, is_on = Counter(), [True]

    def count(event, arguments):
        if is_on and event == "open" and not isinstance(arguments[0], int):
            counts[Path(str(arguments[0])).name] += 1

    sys.addaudithook(count)
    yield counts
    is_on.clear()


@pytest.mark.parametrize("save", [saved_checkpoint, saved_weights, hardened_folder])
def test_an_audit_reads_the_models_file_once(gccs_audit, opened_files, monkeypatch, save):
    np.savez("data.npz", x_test=X[30:], y_test=Y[30:])
    target = save()
    real_open = safetensors.safe_open

    def counted_open(path, *arguments, **options):
        """safetensors opens a file from Rust, where no audit hook sees it."""
        opened_files[Path(path).name] += 1
        return real_open(path, *arguments, **options)

    for name, module in list(sys.modules.items()):
        if name.startswith(("gccs_", "safetensors")) and "safe_open" in vars(module):
            monkeypatch.setattr(module, "safe_open", counted_open)
    opened_files.clear()
    done = gccs_audit(target, "--model=linear:build", "--dataset=data.npz", "--eps=0")
    assert done.status == 0, done.text
    assert opened_files["weights.safetensors" if target == "hard" else target] == 1


def wrapped_without_normalisation():
    return gccs_plugin.wrap(timm.create_model("test_resnet"), 2, normalize=False)


def test_a_function_that_returns_a_wrapped_model_gets_no_normalisation():
    model = gccs_bench.load(f"{__name__}:wrapped_without_normalisation")
    assert isinstance(model, gccs_plugin.GCCSClassifier)
    assert isinstance(model.normalize, nn.Identity)


@pytest.mark.parametrize("flag", ["--model=resnet18", "--weights-key=ema"])
def test_a_flag_with_no_effect_on_the_model_is_refused(gccs_audit, flag):
    done = gccs_audit("linear:trained", "--dataset=digits", flag)
    assert done.status == 2 and f"{flag.partition('=')[0]} has no effect" in done.text


def test_a_class_that_the_model_records_needs_no_flag(gccs_audit):
    names = ["none", "Na", *"abcdefgh"]
    save_images("data", X, Y, names)
    torch.save({"model": linear.trained().state_dict(), "classes": names}, "weights.pth")
    done = gccs_audit("weights.pth", "--model=linear:build", "--dataset=data", "--eps=0")
    assert done.status == 0, done.text
    assert done.report["clean"] == pytest.approx(accuracy(linear.trained(), X, Y))
