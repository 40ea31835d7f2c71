"""`audit` and `curve`."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from gccs_adapters.guard import Guarded, under_attack
from gccs_plugin.common.checks import check_count
from gccs_plugin.common.norms import NORMS

from ._cascade import run_cascade
from ._model import ModelUnderAttack
from ._report import AuditReport
from ._search import Search
from ._warnings import model_warnings, search_warnings


def audit(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    *,
    eps: float,
    norm: str = "linf",
    surrogate: nn.Module | None = None,
    batch_size: int = 128,
    seed: int = 0,
) -> AuditReport:
    """Find each image's worst case within `eps`. The model and random state stay as they were.

    Args:
        model: Any classifier from N×C×H×W images in [0, 1] to logits.
        x: The images.
        y: Their true labels.
        eps: The budget, on the scale of [0, 1] pixels.
        norm: "linf" or "l2".
        surrogate: A model whose gradients are followed too, such as a smooth version of `model`.
        batch_size: The most images that the model sees at once.
        seed: Fixes the attacks' random choices.
    """
    return _reports(model, x, y, [eps], norm, surrogate, batch_size, seed)[0]


def curve(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    *,
    eps: Iterable[float],
    norm: str = "linf",
    surrogate: nn.Module | None = None,
    batch_size: int = 128,
    seed: int = 0,
) -> list[AuditReport]:
    """A report for each budget, in the order given. Accuracy never rises with eps."""
    budgets = eps.tolist() if isinstance(eps, Tensor) else eps
    if not isinstance(budgets, Iterable) or not (budgets := list(budgets)):
        raise ValueError(f"curve needs a list of budgets, such as eps=[0.01, 0.02]; got {eps!r}.")
    return _reports(model, x, y, budgets, norm, surrogate, batch_size, seed)


def audit_with_examples(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    norm: str,
    seed: int,
    examples: Mapping[float, Mapping[str, Tensor]],
) -> list[AuditReport]:
    """A report for each budget in `examples`, which also counts those other attacks' images."""
    return _reports(model, x, y, list(examples), norm, None, 128, seed, examples)


def _reports(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    eps: list[float],
    norm: str,
    surrogate: nn.Module | None,
    batch_size: int,
    seed: int,
    examples: Mapping[float, Mapping[str, Tensor]] | None = None,
) -> list[AuditReport]:
    measure = NORMS[norm]()
    budgets = [measure.checked(budget) for budget in eps]
    batch_size, seed = check_count("batch_size", batch_size), check_count("seed", seed, 0)
    with ExitStack() as stack:
        victim = ModelUnderAttack(stack.enter_context(under_attack(model, seed)), x, y, batch_size)
        guide = None
        if surrogate is not None:
            guide = stack.enter_context(under_attack(surrogate, seed))
            _check_surrogate(guide, victim)
        general, identity = list(model_warnings(victim, measure)), _identity(victim)

        reports, search = {}, None
        for budget in sorted(set(budgets)):
            search = Search(victim, budget, measure, smaller=search)
            if budget > 0:
                run_cascade(search, guide)
            for name, images in (examples[budget] if examples else {}).items():
                search.offer(images)
                search.finish(name)
            reports[budget] = AuditReport(
                budget,
                norm,
                victim.correct,
                search.standing,
                search.accuracy_after,
                search.worst,
                [*general, *search_warnings(search)],
                identity,
            )
    return [reports[budget] for budget in budgets]


def _check_surrogate(surrogate: Guarded, victim: ModelUnderAttack) -> None:
    probe = ModelUnderAttack(surrogate, victim.x[:2], torch.zeros_like(victim.y[:2]), 2)
    if (probe.num_classes, probe.device) != (victim.num_classes, victim.device):
        raise ValueError(
            f"The surrogate has {probe.num_classes} classes and is on {probe.device}; the model "
            f"has {victim.num_classes} and is on {victim.device}."
        )
    if probe.gradient_failure:
        raise ValueError(f"The surrogate cannot be differentiated ({probe.gradient_failure}).")


def _identity(victim: ModelUnderAttack) -> str:
    digest = hashlib.sha256(victim.y.numpy().data)
    for images in victim.x.split(victim.batch_size):
        digest.update(images.cpu().numpy().data)
    return digest.hexdigest()
