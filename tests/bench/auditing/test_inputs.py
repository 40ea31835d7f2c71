"""Every way to hand over images gives the linear model's known optimum."""

import json
import re

import pytest
import safetensors.torch
import torch
from torch.utils.data import DataLoader, TensorDataset

import gccs_plugin
import linear
from gccs_adapters import attack
from gccs_bench import audit, compare, curve
from gccs_bench.auditing import images as images_module
from linear import EPS, MEAN, STD, X, Y
from processes import python
from support import accuracy, everything_about

NORMALISED = (X - MEAN) / STD


def reusing_one_buffer():
    buffer = torch.empty(10, 1, 8, 8)
    for x, y in zip(X.split(10), Y.split(10), strict=True):
        yield buffer.copy_(x), y


def pairs(x=X):
    return zip(x.split(16), Y.split(16), strict=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(TensorDataset(X, Y), batch_size=16),
        lambda: DataLoader(TensorDataset(X, Y, Y), batch_size=7),
        pairs,
        reusing_one_buffer,
        lambda: [{"pixel_values": x, "labels": y} for x, y in pairs()],
        lambda: [(x.numpy(), y.tolist()) for x, y in [(X[:0], Y[:0]), *pairs()]],
        lambda: (X, Y),
    ],
)
def test_any_iterable_of_batches(make):
    model = linear.trained()
    before = everything_about(model)
    report = audit(model, make(), eps=EPS)
    assert everything_about(model) == before
    whole = audit(model, X, Y, eps=EPS)
    assert torch.equal(report.survived, linear.survivors())
    assert torch.equal(report.adversarial, whole.adversarial)
    assert compare(report, whole).difference == 0


def test_many_chunks_make_one_report(monkeypatch):
    monkeypatch.setattr(images_module, "CHUNK_BYTES", 12 * X[0].nbytes)
    model = linear.trained()
    for report in curve(model, pairs(), eps=[EPS, 0.2]):
        assert torch.equal(report.survived, linear.survivors(eps=report.eps))
        assert accuracy(model, report.adversarial, Y) == report.robust == report.by_attack["square"]
        assert (report.adversarial - X).abs().max() <= report.eps + 1e-6


@pytest.mark.slow
def test_memory_does_not_grow_with_the_images():
    script = """
import resource, torch, gccs_bench
from gccs_bench.auditing import images
images.CHUNK_BYTES = 40 * 2**20
model = torch.nn.Sequential(torch.nn.AvgPool2d(128), torch.nn.Flatten(), torch.nn.Linear(4, 2))
def peak(batches):
    stream = ((torch.rand(16, 1, 256, 256), torch.zeros(16).long()) for _ in range(batches))
    gccs_bench.audit(model, stream, eps=0, batch_size=16)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
print(-peak(20) + peak(170))
"""
    assert int(python("-c", script)) < 0.2 * 150 * 4  # MB, for 150 more batches of 4 MB.


def test_normalize():
    model, options = linear.for_normalised_input(), {"eps": EPS, "normalize": (MEAN, STD)}
    for report in (
        audit(model, X, Y, **options),
        audit(model, NORMALISED, Y, already_normalized=True, **options),
        audit(model, pairs(NORMALISED), already_normalized=True, surrogate=model, **options),
        curve(model, pairs(), **options | {"eps": [EPS]})[0],
    ):
        assert torch.equal(report.survived, linear.survivors()) and not report.warnings
        assert (report.adversarial - X).abs().max() == pytest.approx(EPS, abs=1e-6)
    expected = attack(linear.trained(), X, Y, "pgd", eps=EPS, steps=3)
    torch.testing.assert_close(attack(model, X, Y, "pgd", steps=3, **options), expected)


def test_rounding_outside_the_range_is_forgiven():
    x = X.clone()
    x[0, 0, 0, 0] = -3e-8
    report = audit(linear.trained(), x, Y, eps=EPS)
    assert torch.equal(report.survived, linear.survivors()) and report.adversarial.min() == 0


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((X, None), {}, "Labels are needed"),
        ((NORMALISED, Y), {}, "already_normalized=True"),
        ((NORMALISED, Y), {"normalize": (MEAN, STD)}, "already_normalized=True"),
        ((NORMALISED, Y), {"already_normalized": True}, "needs normalize="),
        (
            (NORMALISED, Y),
            {"already_normalized": True, "normalize": (0.5, 0.5)},
            "other statistics",
        ),
        ((X, Y), {"normalize": ([0.5] * 3, [0.5] * 3)}, "N×3×H×W"),
        ((X, Y + 0.5), {}, "integer"),
        ((TensorDataset(X, Y),), {}, "DataLoader"),
        (([[X], [X]],), {}, "images and labels"),
        (([],), {}, "no images"),
        (([(X, Y), (X[..., :4], Y)],), {}, "one shape"),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        audit(linear.trained(), *arguments, eps=EPS, **options)


def test_normalising_twice_is_refused():
    model = gccs_plugin.wrap(
        linear.for_normalised_input(), 10, normalize=(MEAN, STD), keep_head=True
    )
    with pytest.raises(ValueError, match="twice"):
        audit(model, X, Y, eps=EPS, normalize=(MEAN, STD))


def test_figures_by_class_and_saving(tmp_path):
    x, y = X[Y != 4], Y[Y != 4]
    report, survived = audit(linear.trained(), x, y, eps=EPS), linear.survivors(x, y).double()
    expected = {label: survived[y == label].mean().item() for label in y.unique().tolist()}
    assert report.by_class == pytest.approx(expected) and 4 not in expected
    assert report.balanced_robust == pytest.approx(sum(expected.values()) / 9)
    assert report.balanced_robust != report.robust < report.balanced_clean != report.clean

    report.save(tmp_path / "out")
    (stored,) = json.loads((tmp_path / "out/audit.json").read_text())["reports"]
    assert stored == report.to_dict() and stored["robust"] == report.robust
    examples = safetensors.torch.load_file(tmp_path / "out/examples.safetensors")
    assert torch.equal(examples["adversarial.0"], report.adversarial)
    page = (tmp_path / "out/audit.html").read_text()
    order = [expected[int(label)] for label in re.findall(r'"text">class (\d)', page)]
    assert order == sorted(expected.values())
    fallen = y[report.correct & ~report.survived].bincount()
    assert page.count('alt="Attacked"') == fallen.clamp_max(4).sum() > 0

    report.save(tmp_path / "out")
    (tmp_path / "audit.json").write_text("mine")
    with pytest.raises(ValueError, match="was not written by this command"):
        report.save(tmp_path)
