"""Command-line options that several commands share, and their defaults."""

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path

import torch

from gccs_plugin.defaults import MANY_CLASSES, RECOMMENDED_CROSS_ENTROPY
from gccs_plugin.preprocessing.inputs import Normalize
from gccs_plugin.threat_models.norms import NORMS, Linf, Norm

from ..auditing import DEFAULT_EFFORT, EFFORTS
from ..data import BUILT_IN, load_dataset
from ..defenses import Defense
from ..presets import PRESETS
from ..progress import note
from ..training import (
    AUGMENTATIONS,
    OPTIMIZERS,
    Replica,
    Schedule,
    Setup,
    Trainer,
    fastest_precision,
)
from ..user_models import ModelOptions
from ..workers import DEFAULT_TIMEOUT
from ._numbers import count, number, numbers, repeats, size, whole
from ._regime import add_regime_options, regime, with_validation

_LEAST_SIDE_FOR_BF16 = 16  # On smaller images the casts cost more than they save.
_MOST_DECODERS = 256


def budgets(given: list[float] | None, norm: Norm, dataset: str) -> list[float]:
    """Those of --eps, or else the usual one."""
    check_budgets(given, norm)
    return given or [0.1 if dataset in ("digits", "mnist") else 8 / 255]


def check_budgets(given: list[float] | None, norm: Norm) -> None:
    if given is None and not norm.has_usual_eps:
        raise ValueError(f"--norm {norm.name} needs --eps, such as {norm.example_eps:g}.")
    for eps in given or []:
        if eps >= norm.largest_eps:
            raise ValueError(
                f"--eps {eps:g} covers the whole [0, 1] range of a pixel. Did you mean {eps:g}/255?"
            )
        norm.checked(eps)


def add_effort_option(add: Callable[..., object]) -> None:
    add(
        "--effort",
        choices=list(EFFORTS),
        default=DEFAULT_EFFORT,
        help=f"of the audit (default: {DEFAULT_EFFORT})",
    )


def add_data_options(parser: argparse.ArgumentParser, required: bool = False) -> None:
    add = parser.add_argument_group("data").add_argument
    kinds = f"{', '.join(BUILT_IN)}, an .npz file or an image folder"
    add("--dataset", required=required, help=kinds + ("" if required else " (default: digits)"))
    add("--data-dir", type=Path, default=Path("data"), help="torchvision's root (default: data)")
    add("--image-size", type=size, help="N or HxW for a folder (default: its commonest size)")
    add("--device", help="cpu, cuda, cuda:N, mps, xpu and so on (default: cuda if there is one)")
    add("--deterministic", action="store_true", help="only kernels that repeat exactly on a GPU")


def add_user_model_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("a model that was trained elsewhere").add_argument
    add("--mean", type=number, nargs="+", help="of its normalisation: one, or one for each channel")
    add("--std", type=number, nargs="+", help="likewise; both are for pixels in [0, 1]")
    add("--classes", help="its outputs' classes in order: a,b,c or a file with one on each line")
    add("--weights-key", help="which weights to use, where a file holds several sets")


def user_model_options(options: argparse.Namespace, network: str | None = None) -> ModelOptions:
    if (options.mean is None) != (options.std is None):
        raise ValueError("--mean and --std go together.")
    statistics = None if options.mean is None else (options.mean, options.std)
    if statistics:
        Normalize(statistics)
    classes = None
    if options.classes is not None:
        if "," in options.classes:
            written = options.classes.split(",")
        else:
            written = Path(options.classes).read_text(encoding="utf-8-sig").splitlines()
        classes = [name.strip() for name in written if name.strip()]
    return ModelOptions(network or options.model, statistics, classes, options.weights_key)


def add_training_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("training").add_argument
    add("--preset", choices=PRESETS, help="an experiment from the GCCS slides; flags override it")
    add(
        "--model",
        help="small (default), another built-in, timm or torchvision name, module:factory",
    )
    add("--pretrained", action="store_true", help="start from a timm model's published weights")
    add(
        "--eps",
        type=numbers,
        help="the budget (linf: 0.1 for digits and mnist, else 8/255). "
        "A table takes a list, and trains for the first",
    )
    add("--norm", choices=list(NORMS), default=Linf.name)
    add("--epochs", type=repeats, help="default: 20 for digits, else 5")
    add("--fine-tune-epochs", type=repeats, help="default: two fifths of --epochs, rounded up")
    add("--batch-size", type=count, help="default: 64 for digits, else 128")
    add("--optimizer", choices=OPTIMIZERS, help="default: adamw")
    add("--learning-rate", type=number, help="the peak (default: 0.002 for adamw, 0.1 for sgd)")
    add("--weight-decay", type=number, help="default: 0.05 for adamw, 0.0005 for sgd")
    add("--augmentation", choices=AUGMENTATIONS, help="default: none")
    add("--precision", choices=("fp32", "bf16"), help="in training (default: the faster one)")
    add("--train-attack-steps", type=repeats, default=7, help="for pgd-at and trades (default: 7)")
    add("--gccs-cross-entropy", type=number, default=0.0, help="GCCSLoss's cross_entropy weight")
    add("--compile", action="store_true", help="train under torch.compile")
    add("--workers", type=_decoders, help="processes that decode a folder (default: up to 8)")
    add(
        "--timeout",
        type=count,
        default=DEFAULT_TIMEOUT,
        help=f"seconds without progress that end a run under torchrun (default: {DEFAULT_TIMEOUT})",
    )
    add(
        "--best-epoch",
        action=argparse.BooleanOptionalAction,
        help="keep the epoch that is most accurate on the validation images",
    )
    add("--best-robust-epoch", action="store_true", help="likewise, under a short attack")
    add(
        "--weight-averaging",
        type=number,
        default=0,
        help="end with a moving average of the weights, over this share of the run, such as 0.2",
    )
    add_regime_options(parser)


def _decoders(text: str) -> int:
    return whole(text, most=_MOST_DECODERS)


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


def configured_rows(texts: list[str], options: argparse.Namespace) -> list[Defense]:
    """With their options from --config. A flag on the command line beats a row's own value."""
    config, rows = options.config, []
    flags = {"weight_decay": "weight-decay", "learning_rate": "learning-rate"}
    flags["steps"] = "train-attack-steps"
    for text in texts:
        row = Defense.parse(text)
        own = config.tables.get(text, config.tables.get(row.name, {})).items()
        rows.append(row.configured({k: v for k, v in own if flags.get(k) not in config.overridden}))
    return rows


def build_trainer(options: argparse.Namespace) -> Trainer:
    """A flag beats the preset, which beats the default."""
    given = {key: value for key, value in vars(options).items() if value is not None}
    preset = PRESETS[options.preset].options if options.preset else {}
    if given.get("optimizer", preset.get("optimizer")) != preset.get("optimizer"):
        preset = {k: v for k, v in preset.items() if k not in ("learning_rate", "weight_decay")}
    chosen = (preset | given).get
    norm = NORMS[options.norm]()
    check_budgets(options.eps, norm)
    if 0 in (options.eps or []):
        raise ValueError("--eps must be above zero.")
    if options.weight_averaging > 1:
        raise ValueError("--weight-averaging is a share of the run, at most 1.")
    device, drawn = chosen_device(options.device), regime(options)
    data = load_dataset(chosen("dataset", "digits"), options.data_dir, options.image_size)
    data = with_validation(data, options)

    if options.eps and max(options.eps) >= norm.diameter(math.prod(data.shape)):
        raise ValueError(
            f"--eps {max(options.eps):g} in {norm.symbol} lets any image of {data.name} become "
            "any other. Budgets are on the scale of [0, 1] pixels."
        )

    tiny, optimizer = data.name == "digits", chosen("optimizer", "adamw")
    large_enough = min(data.shape[1:]) >= _LEAST_SIDE_FOR_BF16
    schedule = Schedule(
        epochs=chosen("epochs", 20 if tiny else 5),
        batch_size=chosen("batch_size", 64 if tiny else 128),
        optimizer=optimizer,
        learning_rate=chosen("learning_rate", OPTIMIZERS[optimizer][0]),
        weight_decay=chosen("weight_decay", OPTIMIZERS[optimizer][1]),
        augmentation=chosen("augmentation", "none"),
        precision=chosen("precision", fastest_precision(device) if large_enough else "fp32"),
    )
    if min(schedule.batch_size, options.train_images or 2) < 2:
        raise ValueError("--batch-size and --train-images must be at least 2.")
    setup = Setup(
        model=chosen("model", "small"),
        schedule=schedule,
        eps=budgets(options.eps, norm, data.name)[0],
        fine_tune_epochs=chosen("fine_tune_epochs", math.ceil(schedule.epochs * 2 / 5)),
        pretrained=options.pretrained,
        attack_steps=options.train_attack_steps,
        gccs_cross_entropy=options.gccs_cross_entropy,
        best_epoch=options.best_robust_epoch or chosen("best_epoch", False),
        train_images=options.train_images,
        norm=options.norm,
        regime=drawn,
        weight_averaging=options.weight_averaging,
        robust_epoch=options.best_robust_epoch,
        balanced=options.balanced,
    )
    shape, classes = "×".join(map(str, data.shape)), len(data.class_names)
    note(
        f"{data.name}: {len(data.train):,} training and {len(data.test):,} test images of {shape}, "
        f"{classes} classes. Model {setup.model} on {device}."
    )
    for warning in data.warnings:
        note(f"Warning: {warning}")
    if schedule.precision == "bf16" and fastest_precision(device) != "bf16":
        note(
            f"Warning: {device} only emulates bf16, which can be ten times slower. "
            "Try --precision fp32."
        )
    if classes >= MANY_CLASSES and not setup.gccs_cross_entropy:
        note(
            f"With {classes} classes the published GCCS loss is likely to trail cross-entropy. "
            f"Try --gccs-cross-entropy {RECOMMENDED_CROSS_ENTROPY:g}."
        )
    return Trainer(data, setup, device, Replica(decoders=options.workers, compile=options.compile))
