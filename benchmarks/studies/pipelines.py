"""Does a network get the same input from us as from its own pipeline, and give the same logits?

One random model of each timm, torchvision and transformers family is put through `gccs audit`'s
loader and through `wrap`, on a photograph that is not square. Each must match or be refused.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import timm
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image
from torch import Tensor, nn
from torchvision import models
from transformers.models.auto import image_processing_auto, modeling_auto

import gccs_plugin
from gccs_bench.auditing.from_files import audited_models
from gccs_bench.options.commands import AuditCommand
from gccs_bench.options.parsing import read_options
from gccs_plugin._support.networks import logits_in
from gccs_plugin._support.pipelines import own_preprocessing

from .backbone_sweep import build, smallest_of_each_family
from .records import Record, print_table, study_parser

MATCHES, DIFFERS, REFUSED, UNBUILT = "matches", "DIFFERS", "refused", "cannot be built"
TRANSFORMERS_FAMILIES = list(modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES)

_CLASSES = 3
_TINY_TRANSFORMER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_NARROW = {"embed_dim": 24, "depths": [1] * 4}
_TINY: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("swin", "swinv2", "donut-swin"), _NARROW),
    **dict.fromkeys(("hiera", "dinat"), _NARROW | {"embed_dim": 16}),
    **{name: {"depths": [1] * 4, "hidden_sizes": [128] * 4} for name in ("bit", "regnet")},
    "focalnet": {"depths": [1] * 4},
    "cvt": {"depth": [1, 2, 3]},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320},
    "imagegpt": {"n_embd": 16, "n_layer": 1, "n_head": 2},
    "perceiver": {
        "image_size": 224,
        "num_latents": 4,
        "d_latents": 16,
        "d_model": 512,
        "num_self_attends_per_block": 1,
    },
    "shieldgemma2": {
        "text_config": _TINY_TRANSFORMER | {"num_key_value_heads": 1, "vocab_size": 16},
        "vision_config": _TINY_TRANSFORMER,
    },
    "timm_wrapper": {"architecture": "test_resnet", "pretrained_cfg": {"crop_pct": 0.9}},
}
_PROCESSORS: dict[str, dict[str, Any]] = {
    **{name: {"size": 224} for name in ("convnext", "convnextv2", "cvt", "regnet", "resnet")},
    "beit": {"do_center_crop": False},
    "donut-swin": {"size": {"height": 224, "width": 224}},
    "imagegpt": {"size": {"height": 8, "width": 8}, "clusters": torch.rand(512, 3).tolist()},
    "mobilevit": {"size": {"shortest_edge": 288}},
}

Pipeline = Callable[[Image.Image], Tensor]


def photograph() -> Image.Image:
    return Image.fromarray(load_sample_image("china.jpg"))


def compare_transformers(family: str, folder: Path) -> Record:
    try:
        _save_tiny(family, folder / "model")
    except ImportError as error:
        return dict.fromkeys(("audit", "wrap"), f"{UNBUILT}: {str(error).strip()[:70]}")
    network = transformers.AutoModelForImageClassification.from_pretrained(folder / "model")
    processor = transformers.AutoImageProcessor.from_pretrained(folder / "model")

    def pipeline(image: Image.Image) -> Tensor:
        return processor(images=image, return_tensors="pt")["pixel_values"]

    return _compare(network, pipeline, folder, {"target": str(folder / "model")})


def compare_timm(name: str, folder: Path) -> Record:
    network = timm.create_model(name, num_classes=_CLASSES)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    return _compare_weights(network, name, transform, folder)


def compare_torchvision(name: str, folder: Path) -> Record:
    network = build("torchvision", name)
    with torch.no_grad():  # `wrap` leaves a network that was never trained without normalisation.
        for weight in network.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.01)
    if hasattr(network, "transform_input"):
        network.transform_input = True  # type: ignore[assignment]
    transform = next(iter(models.get_model_weights(name))).transforms()
    return _compare_weights(network, f"torchvision/{name}", transform, folder)


def _save_tiny(family: str, folder: Path) -> None:
    usual = transformers.AutoConfig.for_model(family)
    options = _TINY.get(family, {})
    if not options and hasattr(usual, "vision_config"):
        options = {"vision_config": _TINY_TRANSFORMER, "text_config": _TINY_TRANSFORMER}
    elif not options and getattr(usual, "hidden_size", None) == 768:
        options = _TINY_TRANSFORMER
    config = transformers.AutoConfig.for_model(family, num_labels=_CLASSES, **options)
    names = modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES[family]
    getattr(transformers, names if isinstance(names, str) else names[0])(config).save_pretrained(
        folder
    )
    if family != "timm_wrapper":  # Its processor reads the model's config.
        known = image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES.get(family)
        kind = getattr(transformers, (known or {}).get("torchvision", "BitImageProcessor"))
        kind(**_PROCESSORS.get(family, {})).save_pretrained(folder)


def _compare_weights(network: nn.Module, name: str, transform: Pipeline, folder: Path) -> Record:
    torch.save(network.state_dict(), path := folder / "weights.pth")
    arguments = {"target": str(path), "model": name}
    return _compare(network, lambda image: transform(image)[None], folder, arguments)


@torch.no_grad()
def _compare(
    network: nn.Module, pipeline: Pipeline, folder: Path, arguments: dict[str, str]
) -> Record:
    image = photograph()
    (folder / "data/0").mkdir(parents=True)
    image.save(folder / "data/0/photograph.png", compress_level=0)
    options = read_options(AuditCommand, arguments | {"dataset": str(folder / "data")})
    found = {}
    x: Tensor | None
    try:
        (audited,) = audited_models(options, torch.device("cpu"))
        x = pixels = audited.images.tensors()[0]
    except ValueError as error:
        found["audit"], x = _refusal(error, folder), None
    else:
        ours = audited.opened.model, audited.opened.source.network
        found["audit"] = _verdict(*ours, pixels, network, pipeline(image))
    try:
        model = gccs_plugin.wrap(network, _CLASSES)
    except ValueError as error:
        return found | {"wrap": _refusal(error, folder)}
    if x is None:
        own = own_preprocessing(network)
        assert own and own.resizing and own.resizing.function
        x = own.resizing.function(image)[None]
    return found | {"wrap": _verdict(model, model.backbone, x, model.backbone, pipeline(image))}


def _verdict(
    ours: nn.Module, inside: nn.Module, x: Tensor, theirs: nn.Module, given: Tensor
) -> str:
    """A random network may all but ignore its input, so that is compared too."""
    with _inputs_of(inside) as seen:
        z = ours.eval()(x)
    if seen[0].shape != given.shape or not torch.allclose(seen[0], given, atol=1e-4):
        return f"{DIFFERS}: the input"
    expected = logits_in(theirs.eval()(given), theirs)
    is_same = (logits_in(z, ours) - expected).abs().max() <= 1e-3 * expected.abs().max()
    return MATCHES if is_same else f"{DIFFERS}: the logits"


@contextmanager
def _inputs_of(network: nn.Module) -> Iterator[list[Tensor]]:
    seen: list[Tensor] = []
    with network.register_forward_pre_hook(lambda _, given: seen.append(given[0].clone())):
        yield seen


def _refusal(error: ValueError, folder: Path) -> str:
    return f"{REFUSED}: {str(error).replace(f'{folder}/', '')}"


def _smallest_in_torchvision() -> list[str]:
    families: dict[str, list[str]] = {}
    for name in models.list_models(models):
        families.setdefault(models.get_model_builder(name).__module__, []).append(name)
    return [
        min(names, key=lambda name: models.get_model_weights(name).DEFAULT.meta["num_params"])
        for names in families.values()
    ]


def _measure(compare: Callable[[str, Path], Record], name: str) -> Record:
    torch.manual_seed(0)
    with TemporaryDirectory() as folder:
        return compare(name, Path(folder))


def main() -> None:
    records = study_parser(__doc__, "pipelines").parse_args().records
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    libraries = {
        "transformers": (compare_transformers, TRANSFORMERS_FAMILIES),
        "torchvision": (compare_torchvision, _smallest_in_torchvision()),
        "timm": (compare_timm, list(smallest_of_each_family())),
    }
    lines = []
    for library, (compare, names) in libraries.items():
        found = [
            records.once({"library": library, "model": name}, _measure, compare, name)
            for name in names
        ]
        for route in ("audit", "wrap"):
            counts = Counter(one[route].partition(":")[0] for one in found)
            lines.append({"library": library, "route": route, **counts})
    print_table(lines)
    print_table(one for one in records.read() if {one["audit"], one["wrap"]} != {MATCHES})
    raise SystemExit(any(DIFFERS in line for line in lines))


if __name__ == "__main__":
    main()
