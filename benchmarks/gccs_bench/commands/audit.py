"""Find a model's worst-case accuracy, and warn if its robustness looks fake."""

import argparse
from pathlib import Path

import torch
from torch import nn

from gccs_adapters.attacks import Threat, perturb
from gccs_plugin.common.modules import placement
from gccs_plugin.common.norms import NORMS, Linf

from ..attacks import AutoAttack
from ..auditing import curve
from ..checkpoints import check_fits, load
from ..data import Dataset, ImagesInMemory, Split, load_dataset
from ..models import build_network
from ..training import correct
from ._options import (
    add_data_options,
    budgets,
    check_budgets,
    chosen_device,
    count,
    numbers,
    whole,
)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="MODEL", help="a checkpoint, or module:factory for a trained model")
    add("--model", help="module:factory that builds a checkpoint's own network, untrained")
    add("--eps", type=numbers, help="one budget, or several for a curve, such as 2/255,8/255")
    add("--norm", choices=list(NORMS), default=Linf.name)
    add("--surrogate", help="a checkpoint or module:factory whose gradients are followed too")
    add("--attacks", choices=(AutoAttack.name,), help="also run reference AutoAttack")
    add("--attack-images", type=count, default=1000, help="test images (default: 1000)")
    add("--batch-size", type=count, default=128)
    add("--seed", type=whole, default=0)
    add_data_options(parser, required=True)


def run(options: argparse.Namespace) -> str:
    options.config.check_tables(())
    norm = NORMS[options.norm]()
    check_budgets(options.eps, norm)
    device = chosen_device(options.device)
    data = load_dataset(options.dataset, options.data_dir, options.image_size)
    if options.attacks:
        AutoAttack().check(len(data.class_names))
    model = _open(options.target, options.model, data, device)
    surrogate = _open(options.surrogate, None, data, device) if options.surrogate else None

    x, y = data.test.sample(options.attack_images).tensors()
    settings = {key: getattr(options, key) for key in ("norm", "batch_size", "seed")}
    eps = budgets(options.eps, norm, data)
    texts = []
    for report in curve(model, x, y, eps=eps, surrogate=surrogate, **settings):
        texts.append(str(report))
        if options.attacks and report.eps:
            examples = perturb(
                AutoAttack(), model, x, y, Threat(norm, report.eps), seed=options.seed
            )
            survived = report.correct & correct(model, Split.whole(ImagesInMemory(examples), y))
            both = (survived & report.survived).double().mean()
            texts[-1] += f"\nAutoAttack  {survived.double().mean():.1%}; with the audit {both:.1%}"
    return "\n\n".join(texts)


def _open(target: str, network: str | None, data: Dataset, device: torch.device) -> nn.Module:
    classes = len(data.class_names)
    if ":" in target and not Path(target).exists() and not target.endswith(".safetensors"):
        model = build_network(target, data.shape, classes)
    else:
        backbone = build_network(network, data.shape, classes) if network else None
        model = load(target, backbone=backbone)
    check_fits(model, data, target)
    model.to(device).eval()
    try:
        with torch.no_grad():
            z = model(data.test[:1].tensors()[0].to(device, placement(model)[1]))
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"{target} fails on the {data.shape} images of {data.name}: {error}"
        ) from error
    if isinstance(z, torch.Tensor) and z.ndim == 2 and z.shape[1] != classes:
        raise ValueError(f"{target} has {z.shape[1]} outputs; {data.name} has {classes} classes.")
    return model
