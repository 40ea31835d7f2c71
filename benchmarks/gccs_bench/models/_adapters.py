"""PEFT's adapters, such as LoRA, on their base models."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from gccs_plugin.storage.limits import check_classes

from ._extra_keys import some
from ._hugging_face import PROCESSOR_FILES, failing_as, file_in, library, pretrained
from ._weights_file import Weights

ADAPTER_CONFIG = "adapter_config.json"
# As transformers' classifiers name it.
_HEAD = re.compile(r"((cls_)?classifier(\.\d+)?|timm_model\.(fc|classifier|head(\.fc)?))\.weight")


class PeftAdapter:
    def __init__(self, name: str) -> None:
        self.name, self._peft = name, library("peft", name)
        with failing_as(f"PEFT cannot read the adapter {name}"):
            self._config = self._peft.PeftConfig.from_pretrained(name)
            stored = self._peft.load_peft_weights(name, device="cpu")
            self._weights: Weights = {
                key.removeprefix("base_model.model.").replace(".base_layer.", "."): tensor
                for key, tensor in stored.items()
            }
        if getattr(self._config, "megatron_config", None):
            raise ValueError(
                f"The adapter {name} names a module to import (megatron_core), which would run "
                "code. Where you trust it, load it in a module:function of your own."
            )

    @property
    def base_name(self) -> str | None:
        """PEFT records it for transformers' models alone."""
        return self._config.base_model_name_or_path or None

    def hugging_face_base(self, base: str) -> nn.Module:
        """With the head that the adapter has, and with its image processor if it has one."""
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
        classes = self._classes([f"{network.pretrained_cfg.get('classifier')}.weight"])
        if classes not in (None, network.num_classes):
            network.reset_classifier(classes)
            network.pretrained_cfg = network.pretrained_cfg | {"label_names": None}

    def on(self, base: nn.Module) -> Any:
        """PEFT's model, in float32, since 16 bits would round much of the adapter away."""
        advice = "If it was trained on another model, give that one with --model."
        with failing_as(f"The adapter {self.name} does not fit its base model", advice):
            options = {"torch_device": "cpu", "strict_adapter_check": "ignore"}
            adapted = self._peft.PeftModel.from_pretrained(
                base.float(), self.name, config=self._config, **options
            )
            keys = adapted.load_adapter(self.name, "default", **options)  # This one reports them.
            # With bias="all", PEFT saves the bias of a saved module a second time.
            extra = [key for key in keys.unexpected_keys if ".modules_to_save." not in key]
            if faults := [*keys.missing_keys, *extra]:
                raise ValueError(f"only one of them has {some(faults)}")
            return adapted

    def _classes(self, heads: list[str]) -> int | None:
        counts = [len(self._weights[key]) for key in heads if key in self._weights]
        check_classes(max(counts, default=0), self.name)
        return counts[-1] if counts else None


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """transformers would report the head as left random, before the adapter fills it."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def is_adapter(name: str) -> bool:
    return file_in(name, ADAPTER_CONFIG) is not None


def adapter_weights(network: nn.Module) -> Weights:
    """All that PEFT would save of the adapters in it. The tensors are the network's own."""
    has_layers = any(hasattr(part, "base_layer") for part in network.modules())
    owner: Any = next((part for part in network.modules() if "peft_config" in dir(part)), None)
    if owner is None or not has_layers:
        return {}
    from peft import get_peft_model_state_dict

    state, saved = owner.state_dict(keep_vars=True), Weights()
    for at, name in enumerate(owner.peft_config):
        own = get_peft_model_state_dict(owner, dict(state), name, save_embedding_layers=False)
        saved |= {f"{name}.{key}" if at else key: tensor for key, tensor in own.items()}
    return saved
