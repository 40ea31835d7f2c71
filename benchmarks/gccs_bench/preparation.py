"""From a command's options to a device, data and a trainer, with the defaults that fit them."""

import math
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch

from gccs_plugin.arguments.checks import check_choice
from gccs_plugin.defaults import MANY_CLASSES
from gccs_plugin.threat_models.norms import NORMS, Norm
from gccs_plugin.torch_guards.kernels import deterministic
from gccs_plugin.torch_guards.weights import is_trained

from .data import Dataset, draw_training_images, load_dataset, with_held_out, with_validation_set
from .defenses import Defense
from .experiment import (
    Command,
    FileFormat,
    Training,
    TrainingCommand,
)
from .models import BUILT_IN, build_network
from .presets import PRESETS
from .progress import note
from .training import Replica, Trainer, fastest_precision, fitted_schedule

T = TypeVar("T", bound=TrainingCommand)
C = TypeVar("C", bound=Command)

_LEAST_SIDE_FOR_BF16 = 16  # On smaller images the casts cost more than they save.
# Below this, the usual stride of 32 leaves maps of one pixel. There a CPU's bf16 kernel can put NaN
# in the weights that only ever meet padding.
_LEAST_SIDE_FOR_DEEP_BF16 = 64


def usual_eps(dataset: str) -> float:
    return 0.1 if dataset in ("digits", "mnist") else 8 / 255


def check_budgets(given: Sequence[float] | None, norm: Norm) -> None:
    if given is None and not norm.has_usual_eps:
        raise ValueError(f"--norm {norm.name} needs --eps, such as {norm.example_eps:g}.")
    for eps in given or []:
        if eps >= norm.largest_eps:
            raise ValueError(
                f"--eps {eps:g} covers the whole [0, 1] range of a pixel. Did you mean {eps:g}/255?"
            )
        norm.checked(eps)


def chosen_kernels(repeat_exactly: bool) -> AbstractContextManager[None]:
    return deterministic() if repeat_exactly else nullcontext()


def chosen_device(name: str | None) -> torch.device:
    """Without an index, each of a host's processes takes a device of its own."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu":
        return torch.device(name)
    kind, _, index = name.partition(":")
    present = torch.accelerator.current_accelerator(check_available=True)
    if present is None or kind != present.type:
        raise ValueError(
            f"--device takes cpu, cuda, mps or another of PyTorch's accelerators; got {name!r}. "
            f"Here PyTorch sees {present.type if present else 'none'}."
        )
    found = torch.accelerator.device_count()
    if index and not (index.isdecimal() and int(index) < found):
        raise ValueError(f"--device {name}: PyTorch sees {found} of them, numbered from 0.")
    number = int(index) if index else int(os.environ.get("LOCAL_RANK", 0)) % found
    if found > 1:
        torch.accelerator.set_device_index(number)  # Toolkits and collectives use the current one.
    return torch.device(kind, number)


def configured_rows(texts: Sequence[str], options: Command) -> list[Defense]:
    """With their own options. A flag that is given beside a config file beats the row's value."""
    rows = []
    for text in texts:
        row = Defense.parse(text)
        own = options.options.get(text, options.options.get(row.name, {}))
        flags = {key: "train_attack_steps" if key == "steps" else key for key in own}
        kept = {key: value for key, value in own.items() if flags[key] not in options.overriding}
        rows.append(row.configured(kept))
    return rows


def build_trainer(options: TrainingCommand) -> Trainer:
    """A flag beats the preset, which beats the default."""
    options = with_preset(options)
    norm = NORMS[options.norm]()
    check_budgets(options.eps if "eps" in options.model_fields_set else None, norm)
    if 0 in options.eps:
        raise ValueError("--eps must be above zero.")
    device, data = chosen_device(options.device), _load(options)
    setup = Training.of(_with_defaults_for(data, device, options))
    if max(setup.eps) >= norm.diameter(math.prod(data.shape)):
        raise ValueError(
            f"--eps {max(setup.eps):g} in {norm.symbol} lets any image of {data.name} become "
            "any other. Budgets are on the scale of [0, 1] pixels."
        )
    _announce(data, setup, device)
    return Trainer(data, setup, device, Replica(decoders=options.workers, compile=options.compile))


def usual_precision(shape: Sequence[int], device: torch.device, model: str | None) -> str:
    may_shrink_to_a_pixel = device.type == "cpu" and model not in BUILT_IN
    least = _LEAST_SIDE_FOR_DEEP_BF16 if may_shrink_to_a_pixel else _LEAST_SIDE_FOR_BF16
    return fastest_precision(device) if min(shape[1:]) >= least else "fp32"


def with_defaults(options: C, **defaults: Any) -> C:
    """With these values for the options that were not given."""
    given = options.model_fields_set
    return options.but(**{name: value for name, value in defaults.items() if name not in given})


def with_preset(options: T) -> T:
    if options.preset is None:
        return options
    check_choice("preset", options.preset, PRESETS)
    known = type(options).model_fields
    preset = {
        name: value for name, value in PRESETS[options.preset].options.items() if name in known
    }
    if "optimizer" in options.model_fields_set and options.optimizer != preset["optimizer"]:
        preset.pop("learning_rate", None)
        preset.pop("weight_decay", None)
    return with_defaults(options, **preset)


def _load(options: TrainingCommand) -> Dataset:
    data = load_dataset(
        options.dataset, options.data_dir, options.image_size, FileFormat.of(options)
    )
    if options.validation_set:
        return with_validation_set(data, options.validation_set)
    return with_held_out(data, options.hold_out) if options.hold_out else data


def _with_defaults_for(data: Dataset, device: torch.device, options: T) -> T:
    if data.name == "digits":
        options = with_defaults(options, epochs=20, batch_size=64)
    classes, pretrained = len(data.class_names), _pretrained_network(data, options)
    images = draw_training_images(data.train, options, classes, seed=0)
    options = with_defaults(options, **fitted_schedule(options, images, pretrained))
    is_narrow = classes >= MANY_CLASSES and not options.gccs_cross_entropy
    return with_defaults(
        options,
        precision=usual_precision(data.shape, device, options.model),
        normalization="model" if options.pretrained else "data",
        solved_head=pretrained is not None,
        gccs_target="narrow" if is_narrow else "round",
        eps=(usual_eps(data.name),),
        fine_tune_epochs=math.ceil(options.epochs * 2 / 5),
    ).but(best_epoch=options.best_epoch or options.best_robust_epoch)


def _pretrained_network(data: Dataset, options: TrainingCommand) -> torch.nn.Module | None:
    """A user's factory may load weights of its own accord."""
    if not options.pretrained and ":" not in options.model:
        return None
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # Its new head has a say in the learning rate.
        network = build_network(
            options.model, data.shape, len(data.class_names), options.pretrained
        )
    return network if options.pretrained or is_trained(network) else None


def _announce(data: Dataset, setup: Training, device: torch.device) -> None:
    shape, classes = "×".join(map(str, data.shape)), len(data.class_names)
    note(
        f"{data.name}: {len(data.train):,} training and {len(data.test):,} test images of {shape}, "
        f"{classes} classes. Model {setup.model} on {device}."
    )
    for text in data.notes:
        note(text)
    for warning in data.warnings:
        note(f"Warning: {warning}")
    if setup.precision == "bf16" and fastest_precision(device) != "bf16":
        note(
            f"Warning: {device} only emulates bf16, which can be ten times slower. "
            "Try --precision fp32."
        )
