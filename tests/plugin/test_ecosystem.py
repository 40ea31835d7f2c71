"""A wrapped model in other libraries' hands. Lightning is in test_loops.py."""

import inspect

import onnxruntime
import peft
import pytest
import safetensors.torch
import timm
import torch
import transformers

import gccs_plugin
from support import accuracy


@pytest.fixture
def colours():
    y = torch.arange(48) % 3
    return 0.4 * torch.rand(48, 3, 16, 16) + 0.5 * torch.eye(3)[y, :, None, None], y


def vit():
    sizes = {"hidden_size": 24, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_hidden_layers=1, **sizes)
    return transformers.ViTForImageClassification(config)


def lora(**options):
    return peft.LoraConfig(r=2, target_modules=r".*\.(query|value|q_proj|v_proj)", **options)


def trainer_for(model, x, y, folder, **options):
    rows = [{"pixel_values": image, "label": int(label)} for image, label in zip(x, y, strict=True)]
    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=8,
        per_device_train_batch_size=12,
        learning_rate=0.02,
        use_cpu=True,
        save_steps=32,
        report_to=[],
        disable_tqdm=True,
    )
    return transformers.Trainer(model, arguments, train_dataset=rows, **options), rows


def test_pixel_values_give_the_same_logits(colours):
    (x, y), model = colours, gccs_plugin.wrap(vit(), 3).eval()
    assert "pixel_values" in inspect.signature(model.forward).parameters
    assert torch.equal(model(pixel_values=x).logits, model(x))
    assert torch.equal(model(pixel_values=x, labels=y).loss, model.criterion()(model(x), y))
    with pytest.raises(TypeError, match="once"):
        model(x, pixel_values=x)


@pytest.mark.parametrize("own_loss", [False, True])
def test_hugging_faces_trainer_trains_predicts_and_saves(colours, tmp_path, own_loss):
    (x, y), model = colours, gccs_plugin.wrap(vit(), 3, target_mean=5)
    criterion = model.criterion(label_smoothing=0.1)
    options = {"compute_loss_func": lambda output, labels, **_: criterion(output.logits, labels)}
    trainer, rows = trainer_for(model, x, y, tmp_path, **options if own_loss else {})
    trainer.train()
    assert accuracy(model.eval(), x, y) == 1
    torch.testing.assert_close(torch.tensor(trainer.predict(rows).predictions), model(x).detach())
    fresh = gccs_plugin.wrap(vit(), 3).eval()
    safetensors.torch.load_model(fresh, tmp_path / "checkpoint-32/model.safetensors")
    assert torch.equal(fresh(x), model(x)) and fresh.simplex == model.simplex


@pytest.mark.parametrize("order", ["wrapped first", "adapted first"])
def test_lora_trains_the_adapters_and_the_head_alone(colours, tmp_path, order):
    x, y = colours
    if order == "wrapped first":
        model = peft.get_peft_model(
            gccs_plugin.wrap(vit(), 3), lora(modules_to_save=["classifier"])
        )
    else:
        model = gccs_plugin.wrap(peft.get_peft_model(vit(), lora()), 3)
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    trainer_for(model, x, y, tmp_path)[0].train()
    changed = [name for name, weight in model.named_parameters() if not weight.equal(before[name])]
    assert {"lora" in name for name in changed} == {True, False}
    assert all("lora" in name or "classifier" in name for name in changed)
    assert accuracy(model.eval(), x, y) == 1
    if order == "wrapped first":
        torch.testing.assert_close(model(x), model.merge_and_unload()(x), atol=1e-4, rtol=0)


NETWORKS = {"timm": lambda: timm.create_model("test_resnet"), "transformers": vit}


@pytest.fixture(params=NETWORKS)
def exportable(request, colours):
    model = gccs_plugin.wrap(NETWORKS[request.param](), 3, normalize=(0.4, 0.3)).eval()
    model.solve_head(colours)
    return model, colours[0], {"dynamic_shapes": ({0: torch.export.Dim.AUTO},)}


def test_torch_export_survives_a_file(exportable, tmp_path):
    model, x, shapes = exportable
    torch.export.save(torch.export.export(model, (x[:2],), **shapes), tmp_path / "model.pt2")
    torch.testing.assert_close(torch.export.load(tmp_path / "model.pt2").module()(x), model(x))


@pytest.mark.slow
def test_onnxruntime_gives_the_same_logits(exportable, tmp_path):
    model, x, shapes = exportable
    torch.onnx.export(model, (x[:2],), tmp_path / "model.onnx", **shapes)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (logits,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.tensor(logits), model(x).detach(), atol=2e-3, rtol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_the_tracing_onnx_exporter(colours, tmp_path):
    model, x = gccs_plugin.wrap(NETWORKS["timm"](), 3, normalize=(0.4, 0.3)).eval(), colours[0][:2]
    torch.onnx.export(model, (x,), path := str(tmp_path / "model.onnx"), dynamo=False)
    session = onnxruntime.InferenceSession(path)
    (logits,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.tensor(logits), model(x).detach(), atol=1e-4, rtol=0)
