"""The toolkits' own PGD, targeted FGSM and JSMA, at matched settings."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gccs_plugin._checks import check_choice, check_count, check_number

from ._checks import checked_eps
from ._guard import Guarded
from ._toolkits import import_torchattacks, to_art

ATTACKS = ("pgd", "tgsm", "jsma")
TOOLKITS = ("art", "torchattacks")
# Its pair search holds several values × values matrices: 4.6 GB at this size.
MAX_TORCHATTACKS_JSMA_VALUES = 3 * 64 * 64

_OPTIONS = {
    "pgd": {"eps", "norm", "steps", "step_size", "random_start"},
    "tgsm": {"eps", "steps", "step_size", "target"},
    "jsma": {"pixel_budget", "target"},
}


@dataclass(frozen=True)
class Settings:
    """An attack with every default filled in."""

    name: str
    toolkit: str
    norm: str
    budget: float
    steps: int = 0
    step_size: float = 0.0
    random_start: bool = False


def settings_for(name: str, toolkit: str, values: int, **given: object) -> Settings:
    """`values` is the size of one image; an option that is None was not given."""
    check_choice("attack", name, ATTACKS)
    check_choice("toolkit", toolkit, TOOLKITS)
    given = {key: value for key, value in given.items() if value is not None}
    if extra := sorted(given.keys() - _OPTIONS[name]):
        raise ValueError(f"{name} takes no {extra[0]}, only {', '.join(sorted(_OPTIONS[name]))}.")
    if toolkit == "torchattacks":
        import_torchattacks()
    if name == "jsma":
        return Settings(name, toolkit, "l0", _jsma_budget(toolkit, values, given))
    if "eps" not in given:
        raise ValueError(f"{name} needs eps, such as eps=8 / 255.")
    norm = str(given.get("norm", "linf"))
    eps = checked_eps(given["eps"], norm)
    steps = check_count("steps", given.get("steps", 20 if name == "pgd" else 5))
    step_size = eps * (min(max(2.5 / steps, 0.25), 1) if name == "pgd" else 1 / steps)
    if "step_size" in given:
        step_size = check_number("step_size", given["step_size"])
        if norm == "linf" and step_size > 1:
            raise ValueError(f"step_size is on the scale of eps. Did you mean {step_size:g}/255?")
    random_start = bool(given.get("random_start", name == "pgd"))
    return Settings(name, toolkit, norm, eps, steps, step_size, random_start)


def _jsma_budget(toolkit: str, values: int, given: dict[str, object]) -> int:
    if toolkit == "torchattacks" and values > MAX_TORCHATTACKS_JSMA_VALUES:
        raise ValueError(
            f"torchattacks' JSMA needs memory quadratic in an image's {values:,} values; the "
            f"limit is {MAX_TORCHATTACKS_JSMA_VALUES:,}. Use ART's."
        )
    share = check_number("pixel_budget", given.get("pixel_budget", 0.05))
    pairs = int(share * values / 2 + 1e-9)
    if share > 1 or (pairs == 0 and "pixel_budget" in given):
        raise ValueError(
            f"pixel_budget is a share of an image's {values} values, at most 1 and enough for "
            f"one pair; got {share:g}."
        )
    return 2 * max(pairs, 1)


def _gamma(settings: Settings, x: Tensor) -> float:
    """Both toolkits finish the pair that crosses gamma, so aim inside the last one."""
    return (settings.budget - 1.5) / x[0].numel()


def through_art(model: Guarded, x: Tensor, labels: Tensor, settings: Settings) -> Tensor:
    from art.attacks import evasion

    estimator = to_art(model.model, x.shape[1:])
    common = {"batch_size": len(x), "verbose": False}
    steps = {"eps": settings.budget, "eps_step": settings.step_size, "max_iter": settings.steps}
    if settings.name == "pgd":
        norm = np.inf if settings.norm == "linf" else 2
        method = evasion.ProjectedGradientDescentPyTorch(
            estimator, norm, num_random_init=int(settings.random_start), **steps, **common
        )
    elif settings.name == "tgsm":
        method = evasion.BasicIterativeMethod(estimator, targeted=True, **steps, **common)
    else:
        method = evasion.SaliencyMapMethod(estimator, 1.0, _gamma(settings, x), **common)
    one_hot = torch.nn.functional.one_hot(labels, estimator.nb_classes).float()
    return torch.from_numpy(method.generate(x.cpu().numpy(), one_hot.cpu().numpy()))


def through_torchattacks(model: Guarded, x: Tensor, labels: Tensor, settings: Settings) -> Tensor:
    torchattacks = import_torchattacks()
    steps = {"eps": settings.budget, "alpha": settings.step_size, "steps": settings.steps}
    if settings.name == "pgd":
        kind = torchattacks.PGD if settings.norm == "linf" else torchattacks.PGDL2
        return kind(model, random_start=settings.random_start, **steps)(x, labels)
    if settings.name == "tgsm":
        method = torchattacks.BIM(model, **steps)
    else:
        method = torchattacks.JSMA(model, theta=1.0, gamma=_gamma(settings, x))
    method.set_mode_targeted_by_label(quiet=True)
    return method(x, labels)
