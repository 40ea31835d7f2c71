"""GCCS inside the training loops that people already have."""

import pytest
import timm
import torch
import torchvision
from timm.data import Mixup
from torch.nn.functional import interpolate

from gccs_plugin import wrap
from processes import two_ranks
from support import accuracy, tiny_network


def fit(model, digits, step, epochs=6):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for _ in range(epochs):
        for x, y in digits.train.sample(1280).batches(64):
            optimizer.zero_grad()
            step(x.clone(), y).backward()
            optimizer.step()
    return accuracy(model.eval(), *digits.test.tensors())


@pytest.mark.slow
def test_resnet18_trains_under_sgd_at_a_tenth(digits):
    def enlarged(x):
        return interpolate(x, size=16).expand(-1, 3, -1, -1)

    model = wrap(torchvision.models.resnet18(), 10)
    optimizer, criterion = torch.optim.SGD(model.parameters(), 0.1, 0.9), model.criterion()
    # At a constant rate the last step's accuracy is noise, for cross-entropy too.
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60)
    for _ in range(3):
        for x, y in digits.train.sample(1280).batches(64):
            optimizer.zero_grad()
            criterion(model(enlarged(x)), y).backward()
            optimizer.step()
            schedule.step()
    x, y = digits.test.tensors()
    assert accuracy(model.eval(), enlarged(x), y) > 0.8


@pytest.mark.parametrize("mixing", [{"mixup_alpha": 0.4}, {"mixup_alpha": 0, "cutmix_alpha": 1}])
def test_timm_mixup_and_cutmix(digits, mixing):
    model, mix = wrap(tiny_network(), 10), Mixup(num_classes=10, **mixing)

    def step(x, y):
        x, soft = mix(x, y)
        return model.criterion()(model(x), soft)

    assert fit(model, digits, step) > 0.85


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_channels_last(digits, dtype):
    model = wrap(tiny_network(), 10).to(memory_format=torch.channels_last)

    def step(x, y):
        with torch.autocast("cpu", dtype):
            return model.criterion()(model(x.to(memory_format=torch.channels_last)), y)

    assert fit(model, digits, step, epochs=3) > 0.85


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize(
    ("backend", "options"),
    [("inductor", {}), ("aot_eager", {"covariance": "full", "cross_entropy": 1.0})],
)
@pytest.mark.slow
def test_compile_without_a_graph_break(images, backend, options, soft):
    if soft:
        backend = "aot_eager"  # The same graph capture, without a second C++ build.
    x, y = images
    labels = torch.rand(len(y), 10).softmax(dim=1) if soft else y
    model = wrap(tiny_network(), 10, normalize=(0.3, 0.4))
    criterion = model.criterion(**options)

    def step(x, labels):
        return criterion(model(x), labels)

    results = []
    for function in (torch.compile(step, fullgraph=True, backend=backend), step):
        loss = function(x, labels)
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_a_bad_label_under_compile_gives_nan():
    criterion = torch.compile(wrap(tiny_network(), 3).criterion(), fullgraph=True, backend="eager")
    assert criterion(torch.rand(2, 3), torch.tensor([0, 3])).isnan()


def test_export_gives_equal_outputs():
    model, x = wrap(timm.create_model("test_resnet"), 5).eval(), torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))


DISTRIBUTED = """
import copy, sys, torch, gccs_plugin
from torch import nn

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
torch.manual_seed(0)
network = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
alone = gccs_plugin.wrap(network.double().eval(), 3)
x, y = torch.randn(30, 5).double(), torch.randint(3, (30,))
mine = slice(0, 19) if rank == 0 else slice(19, 30)
gradients = {}
for pool in (True, False):
    shared = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
    alone.criterion(pool_ranks=pool, cross_entropy=1)(shared(x[mine]), y[mine]).backward()
    gradients[pool] = torch.cat([weight.grad.flatten() for weight in shared.parameters()])
alone.criterion(cross_entropy=1)(alone(x), y).backward()
joint = torch.cat([weight.grad.flatten() for weight in alone.parameters()])
errors = [(gradients[pool] - joint).abs().max().item() for pool in (True, False)]
sys.stdout.write("{} {}\\n".format(*errors))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


def test_pooled_ranks_match_one_process(in_tmp):
    (in_tmp / "pooling.py").write_text(DISTRIBUTED)
    statuses, printed = two_ranks("pooling")
    assert statuses == [0, 0], printed
    errors = [map(float, text.splitlines()[-1].split()) for text in printed]
    assert all(pooled < 1e-12 and separate > 1e-3 for pooled, separate in errors)
