"""timm's and Hugging Face's models, with their own resizing, normalisation and names."""

from pathlib import Path, PureWindowsPath

import pytest
import safetensors.torch
import timm
import torch
import transformers
from PIL import Image

import gccs_plugin
from gccs_bench.models import sources
from gccs_bench.models.files import ModelOptions
from gccs_bench.models.inputs import match_classes
from gccs_bench.models.sources import load_source
from support import save_images

NAMES = ["zebra", "tabby, tabby cat", "Arctic fox"]
CONFIGS = {
    "resnet": transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1]),
    "vit": transformers.ViTConfig(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        image_size=32,
        patch_size=8,
    ),
}


@pytest.fixture
def photographs(in_tmp):
    for number, name in enumerate(["arctic_fox", "tabby cat"]):
        save_images("photos", torch.rand(1, 3, 200 + 90 * number, 240), torch.tensor([0]), [name])
    return [Image.open(path) for path in sorted(Path("photos").rglob("*.png"))]


def hugging_face_folder(kind):
    CONFIGS[kind].id2label = dict(enumerate(NAMES))
    model = transformers.AutoModelForImageClassification.from_config(CONFIGS[kind]).eval()
    processor = transformers.ViTImageProcessor(
        size=32, image_mean=[0.4, 0.5, 0.6], image_std=[0.2] * 3
    )
    for part in (model, processor):
        part.save_pretrained("own-model")
    return model, processor


def audited_images(done):
    """At eps 0, the examples are the images, here in the order of their labels."""
    examples = safetensors.torch.load_file("audit/examples.safetensors")
    return examples["adversarial.0"][examples["labels"].argsort(descending=True)]


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_hugging_face_model_on_photographs(gccs_audit, photographs, kind):
    _, processor = hugging_face_folder(kind)
    done = gccs_audit("own-model", "--dataset=photos", "--eps=0")
    assert "by name: arctic_fox → 2, tabby cat → 1" in done.text, done.text
    assert "the model's own: mean 0.4 0.5 0.6, std 0.2 0.2 0.2" in done.text
    expected = processor(photographs, return_tensors="pt")["pixel_values"]
    mean = torch.tensor([0.4, 0.5, 0.6])[:, None, None]
    torch.testing.assert_close((audited_images(done) - mean) / 0.2, expected, atol=1e-4, rtol=0)


def test_without_its_processor_the_statistics_must_be_given(gccs_audit, photographs):
    hugging_face_folder("resnet")
    Path("own-model/preprocessor_config.json").unlink()
    assert "Give the mean and std" in gccs_audit("own-model", "--dataset=photos").text
    assert gccs_audit("own-model", "--dataset=photos", "--eps=0", "--mean=0", "--std=1").status == 0


def test_timm_weights_on_photographs(gccs_audit, photographs):
    model = timm.create_model("test_resnet", num_classes=2).eval()
    torch.save(model.state_dict(), "weights.pth")
    config = timm.data.resolve_model_data_config(model)
    flags = ["--model=test_resnet", "--dataset=photos", "--classes=tabby cat,arctic_fox"]
    done = gccs_audit("weights.pth", *flags, "--eps=0")
    expected = torch.stack([timm.data.create_transform(**config)(one) for one in photographs])
    mean, std = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
    torch.testing.assert_close((audited_images(done) - mean) / std, expected)
    assert "Normalisation, the model's own" in done.text


def test_small_images_of_one_size_are_left_as_they_are(gccs_audit):
    save_images("small", torch.rand(4, 3, 32, 32), torch.arange(4) % 2)
    torch.save(timm.create_model("test_resnet", num_classes=2).state_dict(), "weights.pth")
    done = gccs_audit("weights.pth", "--model=test_resnet", "--dataset=small", "--eps=0")
    assert "at 3×32×32, not resized." in done.text and "Normalisation: none" in done.text


@pytest.mark.parametrize("kind", CONFIGS)
def test_wrap_takes_a_hugging_face_model(in_tmp, kind):
    hugging_face_folder(kind)
    backbone = transformers.AutoModelForImageClassification.from_pretrained("own-model")
    x = torch.rand(4, 3, 32, 32)
    kept = gccs_plugin.wrap(backbone, 3, keep_head=True, normalize=False)
    torch.testing.assert_close(kept(x), backbone(x).logits)

    model = gccs_plugin.wrap(backbone, 5).train()
    assert model.normalize.mean.flatten().tolist() == pytest.approx([0.4, 0.5, 0.6])
    model.criterion()(model(x), torch.arange(4)).backward()
    assert all(weight.grad is not None for weight in model.parameters())
    assert (model.backbone.config.num_labels, backbone.config.num_labels) == (5, 3)
    gccs_plugin.save(model, "wrapped")
    torch.testing.assert_close(gccs_plugin.load("wrapped", backbone=backbone)(x), model.eval()(x))


def test_a_hubs_name_keeps_its_slash_on_windows(monkeypatch):
    class Absent(PureWindowsPath):
        def expanduser(self):
            return self

        def is_file(self):
            return False

        is_dir = is_file

    asked = []
    monkeypatch.setattr(sources, "Path", Absent)
    monkeypatch.setattr(
        sources, "_from_library", lambda name, *_: asked.append(name) or (torch.nn.Flatten(), [])
    )
    for name in (names := ["timm/resnet18.a1_in1k", "microsoft/resnet-50"]):
        load_source(name, ModelOptions(), (3, 224, 224), 10)
    assert asked == names


@pytest.mark.parametrize(
    ("classes", "outputs", "names", "expected"),
    [
        (["3", "007"], 10, None, [3, 7]),
        (["1", "2", "3"], 3, None, [0, 1, 2]),
        (["2", "10"], 3, ["10", "2", "9"], [1, 0]),
        (["0", "2"], 3, ["cat", "dog", "fox"], [0, 2]),
        (["Cat", "cat"], 2, ["cat", "Cat"], [1, 0]),
        (["n01440764", "goldfish", "Golden_Retriever"], 1000, None, [0, 1, 207]),
    ],
)
def test_classes_that_match(classes, outputs, names, expected):
    names = names and [[name] for name in names]
    assert match_classes(classes, outputs, names, None, "it")[0] == expected


@pytest.mark.parametrize(
    ("classes", "outputs", "names", "given"),
    [
        (["cat", "dog"], 3, None, None),
        (["3", "10"], 10, None, None),
        (["2", "4"], 3, ["1", "2", "3"], None),
        (["cat", "wolf"], 2, ["cat", "dog"], None),
        (["crane"], 3, ["crane", "crane", "dog"], None),
        (["cat", "dog"], 3, None, ["cat", "dog"]),
    ],
)
def test_classes_that_do_not(classes, outputs, names, given):
    with pytest.raises(ValueError, match="--classes"):
        match_classes(classes, outputs, names and [[name] for name in names], given, "it")
