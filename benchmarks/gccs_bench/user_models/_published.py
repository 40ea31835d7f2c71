"""What timm, torchvision and Hugging Face models say about their own input and classes."""

import importlib
from dataclasses import dataclass
from typing import Any

from PIL import Image
from torch import Tensor, nn
from torchvision import models, transforms

from gccs_plugin.preprocessing.inputs import (
    Statistics,
    declared_statistics,
    image_processor,
    is_hugging_face,
    likely_shape,
    processor_statistics,
)

from ..data import Resize, Size

# For each output, the names that it goes by.
ClassNames = list[list[str]]


@dataclass(frozen=True)
class Preprocessing:
    size: Size
    resize: Resize
    statistics: Statistics | None
    description: str


def download(name: str) -> nn.Module:
    """A timm model with its published weights, or a Hugging Face one by its name or folder."""
    import timm

    try:
        if timm.is_model(name.removeprefix("timm/")):
            return timm.create_model(name.removeprefix("timm/"), pretrained=True)
        classifiers = importlib.import_module("transformers").AutoModelForImageClassification
        model, loading = classifiers.from_pretrained(
            name, trust_remote_code=False, weights_only=True, output_loading_info=True
        )
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{name} is no file, and as a Hugging Face model it needs `pip install transformers`."
        ) from error
    except Exception as error:  # Downloads and builders fail in many ways.
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"There is no checkpoint file at {name}, nor such a model: {cause}"
        ) from error
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(f"{name} is no trained classifier: it lacks {', '.join(missing[:5])}.")
    return model


def usual_size(name: str) -> Size | None:
    """That of a timm or torchvision network, before it is built."""
    import timm

    if ":" not in name and timm.is_model(name):
        return timm.get_pretrained_cfg(name).input_size[1:]
    stock = _torchvision_preprocessing(name)
    return stock.size if stock else None


def own_preprocessing(model: nn.Module, name: str | None = None) -> Preprocessing | None:
    """`name` is what the model was built from: a torchvision model does not know its own."""
    if processor := image_processor(model):
        return _hugging_face_preprocessing(processor)
    if getattr(model, "pretrained_cfg", None):
        return _timm_preprocessing(model)
    return _torchvision_preprocessing(name) if name else None


def _hugging_face_preprocessing(processor: Any) -> Preprocessing:
    def resize(image: Image.Image) -> Tensor:
        pixels = processor(image, do_normalize=False, return_tensors="pt")["pixel_values"][0]
        return pixels.float().clamp(0, 1)

    _, height, width = resize(Image.new("RGB", (64, 64))).shape
    statistics = processor_statistics(processor) or None
    return Preprocessing((height, width), resize, statistics, "its image processor")


def _timm_preprocessing(model: nn.Module) -> Preprocessing:
    from timm.data import create_transform, resolve_model_data_config

    shape = likely_shape(model)
    config = resolve_model_data_config(model) | {"input_size": shape, "mean": (0,), "std": (1,)}
    text = f"timm's {config['interpolation']} resizing, with a crop of {config['crop_pct']:g}"
    return Preprocessing(
        shape[1:], create_transform(**config), declared_statistics(model) or None, text
    )


def _torchvision_preprocessing(name: str) -> Preprocessing | None:
    name = name.removeprefix("torchvision/")
    if name not in models.list_models(models):
        return None
    preset = next(iter(models.get_model_weights(name))).transforms()
    steps = (
        transforms.Resize(preset.resize_size, preset.interpolation),
        transforms.CenterCrop(preset.crop_size),
    )
    resize, side = transforms.Compose([*steps, transforms.ToTensor()]), preset.crop_size[0]
    text = f"torchvision's resizing to {preset.resize_size[0]} and centre crop"
    return Preprocessing((side, side), resize, (preset.mean, preset.std), text)


def own_class_names(model: nn.Module) -> ClassNames | None:
    names = getattr(model, "class_names", None)
    names = names or (getattr(model, "pretrained_cfg", None) or {}).get("label_names")
    if is_hugging_face(model):
        config: Any = model.config
        labels = [str(config.id2label[index]) for index in sorted(config.id2label)]
        if labels != [f"LABEL_{index}" for index in range(len(labels))]:
            return [[label, *label.split(",")] for label in labels]
    return [[str(name)] for name in names] if isinstance(names, list | tuple) else None


def imagenet_names() -> ClassNames:
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    texts = info.label_descriptions(detailed=False)
    return [
        [key, text, *text.split(",")] for key, text in zip(info.label_names(), texts, strict=True)
    ]
