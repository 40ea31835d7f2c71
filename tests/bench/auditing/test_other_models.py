"""Other people's models give the linear model's known optimum, or a message with the cause."""

import io
from collections import namedtuple
from types import SimpleNamespace

import lightning
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction, checkpoint

import linear
from gccs_adapters import attack
from gccs_bench import audit
from gccs_plugin import GCCSLoss, robust_loss
from linear import EPS, X, Y
from support import Then, everything_about, kinds, tiny_network

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

ANY_BATCH = ({0: torch.export.Dim.AUTO},)
Outputs = namedtuple("Outputs", "logits aux_logits")


class Lit(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x):
        return self.net(x)


class Checkpointed(nn.Module):
    def __init__(self, net, reentrant):
        super().__init__()
        self.net, self.reentrant = net, reentrant

    def forward(self, x):
        return checkpoint(self.net, x, use_reentrant=self.reentrant)


def in_inference_mode(net):
    with torch.inference_mode():
        model = linear.build()
        model.load_state_dict(net.state_dict())
    return model


def reloaded_script(net):
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(net), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


FORMS = {
    "dict": lambda net: Then(net, lambda z: {"features": z.repeat(1, 2), "logits": z}),
    "dict with its own key": lambda net: Then(net, lambda z: {"prediction": z, "loss": z.sum()}),
    "object": lambda net: Then(net, lambda z: SimpleNamespace(logits=z)),
    "named tuple": lambda net: Then(net, lambda z: Outputs(z, -z)),
    "logits first": lambda net: Then(net, lambda z: (z, -z.repeat(1, 3), None)),
    "features first": lambda net: Then(net, lambda z: [-z.repeat(1, 3), z]),
    "narrow features last": lambda net: Then(net, lambda z: (z, z[:, :2])),
    "lightning": Lit,
    "exported": lambda net: torch.export.export(net, (X[:4],), dynamic_shapes=ANY_BATCH).module(),
    "scripted": reloaded_script,
    "traced": lambda net: torch.jit.trace(net, X[:4]),
    "frozen": lambda net: torch.jit.freeze(torch.jit.script(net)),
    "compiled": lambda net: torch.compile(net, backend="aot_eager"),
    "reentrant checkpoint": lambda net: Checkpointed(net, True),
    "checkpoint": lambda net: Checkpointed(net, False),
    "inference mode": in_inference_mode,
}


@pytest.mark.parametrize("form", FORMS)
def test_the_audit_finds_the_optimum(form):
    model = FORMS[form](linear.trained())
    trainable = [weight.requires_grad for weight in model.parameters()]
    report = audit(model, X[:49], Y[:49], eps=EPS, batch_size=16)  # The last batch has one image.
    assert torch.equal(report.survived, linear.survivors()[:49]) and report.warnings == []
    assert 0.5 < report.robust < report.clean
    assert [weight.requires_grad for weight in model.parameters()] == trainable
    assert all(weight.grad is None for weight in model.parameters())
    assert "apply" not in vars(CheckpointFunction)


@pytest.mark.parametrize("toolkit", ["art", "torchattacks"])
@pytest.mark.parametrize("form", FORMS)
def test_attack_treats_it_as_the_bare_model(form, toolkit):
    models = linear.trained(), FORMS[form](linear.trained())
    bare, found = (attack(m, X, Y, "pgd", toolkit=toolkit, eps=EPS, steps=2) for m in models)
    torch.testing.assert_close(found, bare)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("form", [form for form in FORMS if form != "inference mode"])
def test_robust_loss_treats_it_as_the_bare_model(form):
    losses, models = [], (linear.trained(), FORMS[form](linear.trained()))
    for model in models:
        torch.manual_seed(0)
        losses.append(robust_loss(model, GCCSLoss(), X, Y, eps=EPS))
    assert losses[1].item() == pytest.approx(losses[0].item())
    if weights := list(models[1].parameters()):
        for loss in losses:
            loss.backward()
        torch.testing.assert_close(weights[0].grad, models[0][1].weight.grad)


def test_robust_loss_and_inference_mode():
    with pytest.raises(ValueError, match="inference_mode"):
        robust_loss(in_inference_mode(linear.trained()), GCCSLoss(), X, Y, eps=EPS)
    model, losses = linear.trained(), []
    for inference in (False, True):
        torch.manual_seed(0)
        with torch.inference_mode(inference):
            losses.append(robust_loss(model, GCCSLoss(), X.clone(), Y.clone(), eps=EPS).item())
    assert losses[0] == losses[1]


@pytest.mark.parametrize("shaped", [lambda z: z, lambda z: z.squeeze()])
def test_one_logit_with_the_labels_that_a_binary_loss_wants(shaped):
    model, y = Then(linear.trained(2), lambda z: shaped(z.diff())), Y[:49] % 2
    report = audit(model, X[:49], y.float()[:, None], eps=EPS, batch_size=16)
    assert torch.equal(report.survived, linear.survivors(X[:49], y, 2)) and not report.warnings


def test_a_quantised_model_is_named_as_such():
    model = torch.ao.quantization.quantize_dynamic(linear.trained(), {nn.Linear})
    warnings = audit(model, X[:4], Y[:4], eps=0.5).warnings
    assert "no gradient" in kinds(warnings) and "quantised" in warnings[0]
    with pytest.raises(ValueError, match="quantised"):
        attack(model, X, Y, "pgd", eps=EPS)
    with pytest.raises(ValueError, match="quantised"):
        robust_loss(model, GCCSLoss(), X, Y, eps=EPS)


def test_a_model_exported_for_one_batch_size():
    with pytest.raises(ValueError, match="dynamic_shapes"):
        audit(torch.export.export(linear.trained(), (X,)), X, Y, eps=EPS)
    with pytest.raises(ValueError, match="dynamic_shapes"):
        model = torch.export.export(linear.trained(), (X[:4],)).module()
        robust_loss(model, GCCSLoss(), X, Y, eps=EPS)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "bake",
    [
        lambda net: torch.export.export(net, (X[:4],), dynamic_shapes=ANY_BATCH).module(),
        lambda net: torch.jit.trace(net, X[:4]),
    ],
)
def test_train_mode_that_was_baked_in(bake):
    model = bake(tiny_network())
    before = everything_about(model)
    with pytest.raises(ValueError, match="in train mode"):
        audit(model, X, Y, eps=EPS)
    assert everything_about(model) == before
