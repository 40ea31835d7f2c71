"""Loading the models and adapters that timm, torchvision, transformers and PEFT publish."""

import copy
import importlib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from gccs_plugin._support.files import check_classes
from gccs_plugin._support.networks import is_hugging_face, stock_networks
from gccs_plugin._support.pipelines import for_own_size, torchvision_preprocessing
from gccs_plugin._support.preprocessing import Preprocessing, Size

from .extra_keys import is_record, passed_over, some
from .networks import timm_config
from .stored import ClassNames
from .weights_file import Weights

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_FOR_PRETRAINING = re.compile(r"(.*\.)?(pooler\.dense\.(weight|bias)|mask_token)")


def library(package: str, name: str) -> ModuleType:
    """Import an optional package, or say that the model `name` needs it."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{name} is no file, and as a Hugging Face model it needs `pip install {package}`."
        ) from error


@contextmanager
def failing_as(complaint: str, advice: str = "") -> Iterator[None]:
    """Turn any error into a ValueError that gives the complaint, the cause and the advice."""
    try:
        yield
    except Exception as error:  # Downloads and builders fail in many ways.
        cause = str(error).strip().partition("\n")[0][:400].rstrip(".")
        raise ValueError(f"{complaint}: {cause}. {advice}".strip()) from error


def file_in(name: str, file: str) -> str | None:
    """Return the path of a file in a model's folder or hub repository, or None if it lacks it."""
    if Path(name).is_dir():
        return str(path) if (path := Path(name, file)).is_file() else None
    cached_file = library("transformers", name).utils.cached_file
    try:
        return cached_file(name, file)
    except (OSError, ValueError):
        return None


def pretrained(classifiers: Any, name: str, **options: Any) -> tuple[nn.Module, dict[str, Any]]:
    """Return the model and transformers' report on its keys. No code that the files name is run."""
    return classifiers.from_pretrained(
        name, trust_remote_code=False, weights_only=True, output_loading_info=True, **options
    )


def read_hugging_face(name: str) -> tuple[nn.Module, list[str]]:
    """Load a classifier with transformers, and return it with notes on any ignored keys."""
    classifiers = library("transformers", name).AutoModelForImageClassification
    with failing_as(f"There is no checkpoint file at {name}, nor a model that transformers reads"):
        model, loading = pretrained(classifiers, name)
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(
            f"{name} is no trained classifier: it lacks {some(missing)}. Give the folder that "
            "save_pretrained wrote after fine-tuning."
        )
    extra = sorted(loading["unexpected_keys"])
    if layers := [key for key in extra if not (is_record(key) or _FOR_PRETRAINING.fullmatch(key))]:
        raise ValueError(
            f"{name} has weights that the network in its config.json lacks: {some(layers)}. Load "
            "it in a module:function of your own."
        )
    return model, passed_over(extra)


IMAGENET_CLASSES = 1000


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
    """Return the preprocessing of torchvision's published weights for this network, if any."""
    weights = _torchvision_weights(name)
    return torchvision_preprocessing(for_own_size(weights, network)) if weights else None


def _torchvision_weights(name: str) -> list[Any]:
    from torchvision import models

    name = name.removeprefix("torchvision/")
    return list(models.get_model_weights(name)) if name in models.list_models(models) else []


def own_class_names(model: nn.Module) -> ClassNames | None:
    """Return the class names that a model carries as an attribute or in its library's config."""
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


ADAPTER_CONFIG = "adapter_config.json"
_PREFIX = "base_model.model."  # PEFT puts this before the base model's own keys.
# transformers' classifiers give these names to their last layer.
_HEAD = re.compile(r"((cls_)?classifier(\.\d+)?|timm_model\.(fc|classifier|head(\.fc)?))\.weight")


class PeftAdapter:
    """Holds the config and the weights of an adapter, from a folder or from the hub."""

    def __init__(self, name: str) -> None:
        self.name, self._peft = name, library("peft", name)
        with failing_as(f"PEFT cannot read the adapter {name}"):
            self._config = self._peft.PeftConfig.from_pretrained(name)
            stored = self._peft.load_peft_weights(name, device="cpu")
        # They are cloned because Windows cannot delete a file that is still mapped.
        self._stored = {key.removeprefix(_PREFIX): tensor.clone() for key, tensor in stored.items()}
        self._weights = {
            key.replace(".base_layer.", "."): tensor for key, tensor in self._stored.items()
        }
        if getattr(self._config, "megatron_config", None):
            raise ValueError(
                f"The adapter {name} names a module to import (megatron_core), which would run "
                "code. Where you trust it, load it in a module:function of your own."
            )

    @property
    def base_name(self) -> str | None:
        """Return the recorded base model. PEFT records it only for transformers' models."""
        return self._config.base_model_name_or_path or None

    def hugging_face_base(self, base: str) -> nn.Module:
        """Load the base model, with the adapter's head size and any image processor it has."""
        transformers = library("transformers", base)
        advice = "Give its folder or name with --model."
        if file_in(base, ADAPTER_CONFIG):
            raise ValueError(f"The base of {self.name}, {base}, is an adapter too. {advice}")
        options: dict[str, Any] = {}
        if base == self.base_name and self._config.revision:
            options["revision"] = self._config.revision
        with failing_as(f"Cannot read {base}, the base model of the adapter {self.name}", advice):
            # The names of a new head's classes are only kept if its config was saved too.
            source, where = (
                (self.name, {}) if file_in(self.name, "config.json") else (base, options)
            )
            config = transformers.AutoConfig.from_pretrained(
                source, trust_remote_code=False, **where
            )
            classes = self._classes([key for key in self._weights if _HEAD.fullmatch(key)])
            if classes not in (None, config.num_labels):
                config.num_labels = classes
            classifiers = transformers.AutoModelForImageClassification
            with _quiet(transformers.logging):
                network, loading = pretrained(
                    classifiers, base, config=config, ignore_mismatched_sizes=True, **options
                )
        resized = (key if isinstance(key, str) else key[0] for key in loading["mismatched_keys"])
        if missing := sorted({*loading["missing_keys"], *resized} - self._weights.keys()):
            raise ValueError(
                f"Neither the adapter {self.name} nor its base {base} has {some(missing)}. Save "
                "the adapter with those layers in modules_to_save, or save the merged model."
            )
        if any(file_in(self.name, file) for file in PROCESSOR_FILES):
            network.name_or_path = self.name  # type: ignore[assignment]
        return network

    def resize_timm_head(self, network: Any) -> None:
        """Give a timm network as many outputs as the adapter's saved head has."""
        classes = self._classes([f"{network.pretrained_cfg.get('classifier')}.weight"])
        if classes not in (None, network.num_classes):
            network.reset_classifier(classes)
            network.pretrained_cfg = network.pretrained_cfg | {"label_names": None}

    def on(self, base: nn.Module) -> Any:
        """Apply the adapter to `base`, and return PEFT's model.

        It is in float32, since 16 bits would round much of the adapter away.
        """
        config, new_keys = copy.deepcopy(self._config), _current_keys(base, self._stored)
        config.inference_mode = True
        advice = "If it was trained on another model, give that one with --model."
        if is_hugging_face(base) and not all(_layer_of(base, key) for key in self._stored):
            advice = (
                "The installed transformers has no layers of some names in the adapter, and "
                "version 5 renamed many. Install the major version that the adapter was trained "
                "with, or check that --model gives its base."
            )
        with failing_as(f"The adapter {self.name} does not fit its base model", advice):
            if any(old != new for old, new in new_keys.items()):
                _retarget(config, base, new_keys)
            weights = {_PREFIX + new_keys[key]: tensor for key, tensor in self._stored.items()}
            adapted = self._peft.PeftModel(base.float(), config).eval()
            needed = self._peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
            _refuse_unshared(needed.keys() - weights.keys())
            _refuse_unshared(self._peft.set_peft_model_state_dict(adapted, weights).unexpected_keys)
            return adapted

    def _classes(self, heads: list[str]) -> int | None:
        counts = [len(self._weights[key]) for key in heads if key in self._weights]
        check_classes(max(counts, default=0), self.name)
        return counts[-1] if counts else None


def _refuse_unshared(keys: Iterable[str]) -> None:
    """Raise if there are keys that only the adapter's file or only the adapted model has."""
    # With bias="all", some releases of PEFT save the bias of a saved module a second time.
    if faults := sorted(key for key in keys if ".modules_to_save." not in key):
        raise ValueError(f"only one of them has {some(faults)}")


def _current_keys(base: nn.Module, keys: Iterable[str]) -> dict[str, str]:
    """Map each key to its name in the installed transformers. Version 5 renamed many layers."""
    if not is_hugging_face(base) or find_spec("transformers.conversion_mapping") is None:
        return {key: key for key in keys}
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    conversions = get_model_conversion_mapping(base)
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    return {
        key: key if _layer_of(base, key) else rename_source_key(key, renamings, [])[0]
        for key in keys
    }


def _layer_of(base: nn.Module, key: str) -> str | None:
    """Return the name of the innermost layer that `key` belongs to, if `base` has that layer."""
    module, parts = base, key.split(".")
    for depth, part in enumerate(parts):
        children = dict(module.named_children())
        if part not in children:
            is_own = not children or part in dict(module.named_parameters(recurse=False))
            return ".".join(parts[:depth]) if is_own else None
        module = children[part]
    return None


def _retarget(config: Any, base: nn.Module, new_keys: dict[str, str]) -> None:
    """Make `config` name each adapted layer in full, in place of its patterns for the old names."""
    from peft.utils.other import get_pattern_key

    own, layers = base.state_dict(), {}
    for old, new in new_keys.items():
        if (layer := _layer_of(base, new)) and new.replace(".base_layer.", ".") not in own:
            layers[layer] = old.removesuffix(new.removeprefix(layer))
    config.target_modules = set(layers)
    config.layers_to_transform = config.layers_pattern = config.exclude_modules = None
    for name in ("rank_pattern", "alpha_pattern"):
        if values := getattr(config, name, None):
            patterns = {layer: get_pattern_key(values, old) for layer, old in layers.items()}
            renamed = {
                layer: values[pattern] for layer, pattern in patterns.items() if pattern in values
            }
            setattr(config, name, renamed)


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """Silence transformers, which would report the head as random before the adapter fills it."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def is_adapter(name: str) -> bool:
    """Return whether a folder or a hub repository holds a PEFT adapter."""
    return file_in(name, ADAPTER_CONFIG) is not None


def adapter_weights(network: nn.Module) -> Weights:
    """Return all that PEFT would save of the network's adapters, without copying any tensor."""
    has_layers = any(hasattr(part, "base_layer") for part in network.modules())
    owner: Any = next((part for part in network.modules() if "peft_config" in dir(part)), None)
    if owner is None or not has_layers:
        return {}
    from peft import get_peft_model_state_dict

    state, saved = owner.state_dict(keep_vars=True), Weights()
    for index, name in enumerate(owner.peft_config):
        own = get_peft_model_state_dict(owner, dict(state), name, save_embedding_layers=False)
        saved |= {f"{name}.{key}" if index else key: tensor for key, tensor in own.items()}
    return saved
