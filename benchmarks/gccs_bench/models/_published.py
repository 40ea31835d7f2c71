"""What timm, torchvision and Hugging Face publish: models, their pipelines and their classes."""

import importlib
from typing import Any

from torch import nn

from gccs_plugin.preprocessing.pipelines import torchvision_preprocessing
from gccs_plugin.preprocessing.steps import Preprocessing, Size
from gccs_plugin.torch_guards.libraries import is_hugging_face, stock_networks

from ._networks import timm_config

IMAGENET_CLASSES = 1000

# For each output, the names that it goes by.
ClassNames = list[list[str]]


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
    if config := timm_config(name):
        return config.input_size[1:]
    weights = _torchvision_weights(name)
    return (weights[0].transforms().crop_size[0],) * 2 if weights else None


def published_by_torchvision(name: str, sha256: str) -> Preprocessing | None:
    """The pipeline of a file that torchvision publishes. Its address has the digest's start."""
    for weights in _torchvision_weights(name):
        if sha256.startswith(weights.url.rpartition("-")[2].removesuffix(".pth")):
            return torchvision_preprocessing(weights)
    return None


def usual_in_torchvision(name: str) -> Preprocessing | None:
    weights = _torchvision_weights(name)
    return torchvision_preprocessing(weights[0]) if weights else None


def _torchvision_weights(name: str) -> list[Any]:
    from torchvision import models

    name = name.removeprefix("torchvision/")
    return list(models.get_model_weights(name)) if name in models.list_models(models) else []


def own_class_names(model: nn.Module) -> ClassNames | None:
    names = getattr(model, "class_names", None)
    names = names or (getattr(model, "pretrained_cfg", None) or {}).get("label_names")
    config = getattr(model, "config", None)
    if any(is_hugging_face(one) and one.config is config for one in stock_networks(model)):
        numbered: dict[int, str] = getattr(config, "id2label", None) or {}
        labels = [str(numbered[index]) for index in sorted(numbered)]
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
