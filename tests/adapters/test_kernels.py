"""The choice of kernels, as far as a CPU shows it."""

import pytest
import timm
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import gccs_plugin
import linear
from gccs_adapters import attack
from gccs_bench import audit
from gccs_bench.defenses.defense import Defense
from gccs_bench.defenses.parts import Context
from gccs_bench.devices import deterministic
from gccs_plugin._support.devices import is_recurrent, to_device
from linear import X, Y
from processes import python
from support import Recurrent, everything_about, kinds

# In a process of its own, since torch has no way back to its first settings.
PRECISIONS = """
import os, torch
from torch import backends as b
from gccs_adapters.guard import under_attack

NEW = ["b", "b.cudnn", "b.cuda.matmul", "b.cudnn.conv", "b.cudnn.rnn", "b.mkldnn.matmul"]
OLD = ["b.cudnn.allow_tf32", "b.cuda.matmul.allow_tf32", "torch.get_float32_matmul_precision()"]

def read(expression):
    try:
        return eval(expression)
    except RuntimeError:
        return "mixed"

def settings():
    return [read(f"{name}.fp32_precision") for name in NEW] + list(map(read, OLD))

for choice in [
    "pass",
    "b.cuda.matmul.allow_tf32 = True",
    "b.cudnn.allow_tf32 = False; torch.set_float32_matmul_precision('medium')",
    "b.fp32_precision = 'tf32'",
    "b.cuda.matmul.fp32_precision = 'tf32'; b.cudnn.conv.fp32_precision = 'ieee'",
    "b.cudnn.fp32_precision = 'ieee'; b.mkldnn.matmul.fp32_precision = 'bf16'",
]:
    if not os.fork():
        exec(choice)
        before = settings()
        with under_attack(torch.nn.Linear(1, 1), 0):
            inside = settings()
        exact = {*inside[2:6]} <= {"ieee", "none"}
        print(exact and settings() == before or (choice, before, inside, settings()))
        os._exit(0)
    os.wait()
"""


def test_tf32_is_off_under_attack_and_the_callers_settings_return():
    assert python("-u", "-c", PRECISIONS).splitlines() == ["True"] * 6


AFTERWARDS = """
import torch
from gccs_adapters.guard import under_attack

with under_attack(torch.nn.Linear(1, 1), 0):
    pass
torch.backends.fp32_precision = "ieee"
print(torch.backends.cudnn.conv.fp32_precision)

class Flagged(torch.nn.Flatten):
    def forward(self, x):
        with torch.backends.cudnn.flags(enabled=False):
            return super().forward(x)

torch.backends.fp32_precision = "none"
with under_attack(Flagged(), 0) as model:
    print(model(torch.zeros(1, 1, 2, 2)).shape[1], end=" ")
print(torch.backends.cudnn.allow_tf32)
"""


def test_torchs_global_switch_still_works_afterwards_and_a_model_may_use_the_older_flags():
    unattacked = AFTERWARDS.replace("with under_attack(torch.nn.Linear(1, 1), 0):", "if True:")
    expected = python("-c", unattacked).split()[0]  # "ieee", except in the oldest torch.
    assert python("-c", AFTERWARDS).splitlines() == [expected, "4 True"]


@pytest.mark.parametrize(("device", "waits"), [("mps", True), ("cuda", False)])
def test_only_cuda_may_use_a_copy_before_it_has_arrived(device, waits):
    class Copies(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return kwargs if function is torch.Tensor.to else function(*args, **(kwargs or {}))

    with Copies():
        assert to_device(torch.arange(4), torch.device(device)) == {"non_blocking": not waits}


def test_a_recurrent_model_is_attacked_in_eval_mode():
    model = Recurrent().eval()
    y = model(X).argmax(dim=1)
    with pytest.raises(RuntimeError, match="cudnn RNN"):
        model(X).sum().backward()
    before = everything_about(model)
    assert "no gradient" not in kinds(audit(model, X, y, eps=0.1, effort="quick").warnings)
    for toolkit in ("art", "torchattacks"):
        moved = attack(model, X, y, "pgd", toolkit=toolkit, eps=0.3)
        before_attack, after = (model(one).log_softmax(dim=1)[range(50), y] for one in (X, moved))
        assert (after < before_attack).all()
    assert everything_about(model) == before and torch.backends.cudnn.enabled
    wrapped = gccs_plugin.wrap(model.train(), 10)
    gccs_plugin.robust_loss(wrapped, wrapped.criterion(), X, Y, eps=0.1).backward()


def test_recurrence_is_seen_in_graphs():
    model = nn.Sequential(nn.GRU(8, 4))
    exported = torch.export.export(model, (X[:2, 0],)).module()
    assert is_recurrent(torch.jit.trace(model, X[:2, 0])) and is_recurrent(exported)
    assert not is_recurrent(linear.trained())


@pytest.mark.parametrize("name", ["jacobian", "input-gradient", "cross-lipschitz"])
def test_a_vision_transformer_trains_with_the_regularisers(name):
    """timm's unfused attention is the oracle."""
    model = timm.create_model("test_vit", img_size=8, patch_size=4, in_chans=1, num_classes=10)
    gradients = []
    for fused in (True, False):
        for block in model.blocks:
            block.attn.fused_attn = fused
        torch.manual_seed(1)
        loss = Defense.parse(name).loss(Context(0.1))(model, X, Y)
        gradients.append(torch.autograd.grad(loss, model.blocks[0].attn.qkv.weight)[0])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


def test_an_operation_with_no_deterministic_kernel_is_named():
    with pytest.raises(ValueError, match="kernel for put_"), deterministic():
        torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))
    assert not torch.are_deterministic_algorithms_enabled()
