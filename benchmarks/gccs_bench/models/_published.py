"""Look up the models, preprocessing and class names that the libraries publish."""

from typing import Any

from torch import nn

from gccs_plugin.preprocessing.pipelines import for_own_size, torchvision_preprocessing
from gccs_plugin.preprocessing.steps import Preprocessing, Size
from gccs_plugin.torch_guards.libraries import is_hugging_face, stock_networks

from ._hugging_face import failing_as
from ._networks import timm_config

IMAGENET_CLASSES = 1000

# Each output has a list of the names that it goes by.
ClassNames = list[list[str]]


def download_from_timm(name: str) -> nn.Module:
    import timm

    with failing_as(f"There is no checkpoint file at {name}, nor such a model"):
        return timm.create_model(name.removeprefix("timm/"), pretrained=True)


def usual_sizes(name: str) -> list[Size]:
    """Return the image sizes of a timm or torchvision network, without building it."""
    if config := timm_config(name):
        return [config.input_size[1:]]
    sides = (weights.transforms().crop_size[0] for weights in _torchvision_weights(name))
    return [(side, side) for side in dict.fromkeys(sides)]


def published_by_torchvision(name: str, sha256: str) -> Preprocessing | None:
    """Return the preprocessing of a file that torchvision publishes, or None for another file.

    The address of a published file ends with the start of its digest.
    """
    for weights in _torchvision_weights(name):
        if sha256.startswith(weights.url.rpartition("-")[2].removesuffix(".pth")):
            return torchvision_preprocessing(weights)
    return None


def usual_in_torchvision(name: str, network: nn.Module) -> Preprocessing | None:
    weights = _torchvision_weights(name)
    return torchvision_preprocessing(for_own_size(weights, network)) if weights else None


def _torchvision_weights(name: str) -> list[Any]:
    from torchvision import models

    name = name.removeprefix("torchvision/")
    return list(models.get_model_weights(name)) if name in models.list_models(models) else []


def own_class_names(model: nn.Module) -> ClassNames | None:
    names = getattr(model, "class_names", None)
    if not names and (labelled := _timm_labels(getattr(model, "pretrained_cfg", None) or {})):
        return labelled
    config = getattr(model, "config", None)
    if any(
        is_hugging_face(network) and network.config is config for network in stock_networks(model)
    ):
        numbered: dict[int, str] = getattr(config, "id2label", None) or {}
        labels = [str(numbered[index]) for index in sorted(numbered)]
        if labels != [f"LABEL_{index}" for index in range(len(labels))]:
            return [[label, *label.split(",")] for label in labels]
    return [[str(name)] for name in names] if isinstance(names, list | tuple) else None


def _timm_labels(config: dict[str, Any]) -> ClassNames:
    """Return the class names in timm's config, which has a list or a dict that may have gaps."""
    names, described = config.get("label_names") or [], config.get("label_descriptions") or {}
    if isinstance(names, dict):
        by_output = {str(output): name for output, name in names.items()}
        outputs = range(config.get("num_classes") or len(names))
        names = [by_output.get(str(output), f"output {output}") for output in outputs]
    return [[str(name), str(described.get(name, name))] for name in names]


def imagenet_names() -> ClassNames:
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    texts = info.label_descriptions(detailed=False)
    return [
        [key, text, *text.split(",")] for key, text in zip(info.label_names(), texts, strict=True)
    ]
