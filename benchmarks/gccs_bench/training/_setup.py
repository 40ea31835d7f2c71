"""Turning a command's options into a device, data and a trainer, with defaults that fit."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from gccs_plugin.defaults import MANY_CLASSES
from gccs_plugin.threat_models.norms import NORMS
from gccs_plugin.torch_guards.weights import weights_digest

from ..data import Dataset, draw_training_images, load_dataset, with_class_order, with_validation
from ..defenses import Defense, RowNetwork
from ..experiment import Command, Experiment, FileFormat, Training, TrainingCommand
from ..measures import check_budgets
from ..models import BUILT_IN, listed_classes
from ..rendering import note
from ..workers import chosen_device
from ._building import Blueprint
from ._defaults import fastest_precision, fitted_schedule
from ._replica import Replica
from ._trainer import Trainer

_LEAST_SIDE_FOR_BF16 = 16  # On smaller images the casts cost more than they save.
# Below this, the usual stride of 32 leaves maps of one pixel. There a CPU's bf16 kernel can put NaN
# in the weights that only ever meet padding.
_LEAST_SIDE_FOR_DEEP_BF16 = 64
# These flags override a defense's options. None overrides its network, which is part of it.
_FLAGS_OF_ROWS = {"weight_decay": "weight_decay", "learning_rate": "learning_rate"}
_FLAGS_OF_PARTS = {"steps": "train_attack_steps"}


def configured_rows(texts: Sequence[str], options: Command) -> list[Defense]:
    """Return the defenses with their options. A flag overrides a value in a config file."""
    rows = []
    for text in texts:
        row = Defense.parse(text)
        own = options.options.get(text, options.options.get(row.name, {}))
        flags = _FLAGS_OF_ROWS if row.has_own_loss else _FLAGS_OF_ROWS | _FLAGS_OF_PARTS
        kept = {
            key: value for key, value in own.items() if flags.get(key) not in options.overriding
        }
        if "model" in kept and "normalization" in options.model_fields_set:
            kept.setdefault("normalization", vars(options)["normalization"])
        rows.append(row.configured(kept))
    return rows


def build_trainer(options: TrainingCommand) -> Trainer:
    """Open the data and settle every option. A flag overrides the preset, and that the default."""
    options = options.with_preset()
    norm = NORMS[options.norm]()
    check_budgets(options.eps if "eps" in options.model_fields_set else None, norm)
    if 0 in options.eps:
        raise ValueError("--eps must be above zero.")
    device, choices = chosen_device(options.device), FileFormat.of(options)
    if options.cuda_graphs and device.type != "cuda":
        raise ValueError(f"--cuda-graphs needs a CUDA device, and this run is on {device}.")
    classes = listed_classes(options.classes) or []
    data = load_dataset(
        options.dataset, options.data_dir, options.image_size, choices, classes=classes
    )
    # Beside --checkpoint, the flag lists that model's outputs, of which the data may lack some.
    if classes and not (isinstance(options, Experiment) and options.checkpoint):
        data = with_class_order(data, classes)
    data = with_validation(data, options)
    pretrained = Blueprint.of(options, RowNetwork()).trained_network(data)
    setup = Training.of(_with_fitted_defaults(options, data, pretrained, device))
    if max(setup.eps) >= norm.diameter(math.prod(data.shape)):
        raise ValueError(
            f"--eps {max(setup.eps):g} in {norm.symbol} lets any image of {data.name} become "
            "any other. Budgets are on the scale of [0, 1] pixels."
        )
    is_default = setup.solved_head and "solved_head" not in options.model_fields_set
    if is_default and not Trainer(data, setup, device).can_solve_head():
        setup = setup.but(solved_head=False)
    _announce(data, setup, device)
    replica = Replica(
        decoders=options.workers, compile=options.compile, cuda_graphs=options.cuda_graphs
    )
    start_weights = None if pretrained is None else weights_digest(pretrained)
    return Trainer(data, setup, device, replica, start_weights)


def usual_precision(shape: Sequence[int], device: torch.device, model: str | None) -> str:
    may_shrink_to_a_pixel = device.type == "cpu" and model not in BUILT_IN
    least = _LEAST_SIDE_FOR_DEEP_BF16 if may_shrink_to_a_pixel else _LEAST_SIDE_FOR_BF16
    return fastest_precision(device) if min(shape[1:]) >= least else "fp32"


def _with_fitted_defaults(
    options: TrainingCommand, data: Dataset, pretrained: nn.Module | None, device: torch.device
) -> TrainingCommand:
    if data.is_built_in("digits"):
        options = options.with_defaults(epochs=20, batch_size=64)
    classes = len(data.class_names)
    images = draw_training_images(data.train, options, classes, seed=0)
    options = options.with_defaults(**fitted_schedule(options, images, pretrained))
    is_narrow = classes >= MANY_CLASSES and not options.gccs_cross_entropy
    return options.with_defaults(
        precision=usual_precision(data.shape, device, options.model),
        normalization=Blueprint.of(options, RowNetwork()).usual_normalization(
            has_trained_weights=pretrained is not None
        ),
        solved_head=pretrained is not None,
        gccs_target="narrow" if is_narrow else "round",
        eps=(data.usual_eps,),
        fine_tune_epochs=math.ceil(options.epochs * 2 / 5),
    ).but(best_epoch=options.best_epoch or options.best_robust_epoch)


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
