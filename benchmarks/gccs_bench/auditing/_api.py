"""The audit's Python functions: `audit`, `curve` and `distances`."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn

from gccs_adapters.guard import as_module
from gccs_plugin.preprocessing.normalize import Statistics
from gccs_plugin.torch_guards.weights import weights_digest

from ._audit import Audit
from ._batches import Chunks
from ._inputs import StatedInput
from ._targets import Targets
from .attacks.schedule import DEFAULT_EFFORT
from .diagnosis.advice import Advice
from .reporting.distances import DistanceReport
from .reporting.findings import Findings
from .reporting.records import Provenance, preprocessing_record
from .reporting.report import AuditReport


def audit(
    model: nn.Module,
    x: Tensor | Iterable[Any],
    y: Tensor | None = None,
    *,
    eps: float,
    norm: str = "linf",
    targets: int | Iterable[int] | None = None,
    normalize: Statistics | Literal[False] | None = None,
    already_normalized: bool = False,
    channel_order: str | None = None,
    classes: Iterable[int] | None = None,
    surrogate: nn.Module | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    effort: str = DEFAULT_EFFORT,
) -> AuditReport:
    """Measure robust accuracy within `eps`. The model and the random state stay as they were.

    The model is taken as it is. If it does better with another normalisation, or with another
    order of channels or classes, a `ValueError` says so and nothing is attacked. What
    `normalize`, `channel_order` or `classes` states is obeyed, and draws only a warning.

    Args:
        model: Any classifier of N×C×H×W images. Its logits may be in a dict, a tuple or an
            object with `.logits`. For two classes it may return one logit or one probability, for
            class 1. It may mask a class with -inf. If it returns labels, it may abstain with -1,
            which counts as an error.
        x: The images, in [0, 1]; or any iterable of (images, labels) batches, which is read once.
        y: The true labels, unless `x` holds them.
        eps: The budget, on the scale of [0, 1] pixels whatever the normalisation.
        norm: "linf", "l2", "l1", or "l0", where eps is the number of values that may change.
        targets: One class, or one for each image. An attack then succeeds only if the model
            predicts that class, and never on an image whose label is its target.
        normalize: `(mean, std)`, if the model expects normalised input, or False if it does not.
        already_normalized: The images come normalised with those statistics.
        channel_order: "bgr" reverses the channels before `normalize`, and "rgb" does not.
        classes: The model's output for each label. Its other outputs are masked.
        surrogate: A model whose gradients are followed too, such as a smooth version of `model`.
            It takes the same input.
        batch_size: The most images that the model sees at once. The default suits the device.
        seed: Fixes the attacks' random choices.
        effort: "quick" stops before the long runs of "standard", and "thorough" goes on from its
            end, at several times the cost. More effort is never weaker on any image.
    """
    stated = StatedInput.checked(normalize, channel_order, classes)
    plan = Audit([eps], norm, batch_size, seed, effort, targets=Targets.checked(targets, x))
    found = _findings(plan, stated, model, surrogate, x, y, already_normalized=already_normalized)
    return found.reports[0]


def curve(
    model: nn.Module,
    x: Tensor | Iterable[Any],
    y: Tensor | None = None,
    *,
    eps: Iterable[float],
    norm: str = "linf",
    targets: int | Iterable[int] | None = None,
    normalize: Statistics | Literal[False] | None = None,
    already_normalized: bool = False,
    channel_order: str | None = None,
    classes: Iterable[int] | None = None,
    surrogate: nn.Module | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    effort: str = DEFAULT_EFFORT,
) -> list[AuditReport]:
    """Run `audit` at each budget, and return the reports in that order. Accuracy never rises."""
    budgets = eps.tolist() if isinstance(eps, Tensor) else eps
    if not isinstance(budgets, Iterable) or not (budgets := list(budgets)):
        raise ValueError(f"curve needs a list of budgets, such as eps=[0.01, 0.02]; got {eps!r}.")
    stated = StatedInput.checked(normalize, channel_order, classes)
    plan = Audit(budgets, norm, batch_size, seed, effort, targets=Targets.checked(targets, x))
    found = _findings(plan, stated, model, surrogate, x, y, already_normalized=already_normalized)
    return found.reports


def distances(
    model: nn.Module,
    x: Tensor | Iterable[Any],
    y: Tensor | None = None,
    *,
    norm: str = "linf",
    targets: int | Iterable[int] | None = None,
    normalize: Statistics | Literal[False] | None = None,
    already_normalized: bool = False,
    channel_order: str | None = None,
    classes: Iterable[int] | None = None,
    surrogate: nn.Module | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    effort: str = DEFAULT_EFFORT,
) -> DistanceReport:
    """Find each image's smallest perturbation, and so the accuracy at every budget.

    The arguments are those of `audit`. A model whose outputs are random is refused.
    """
    stated = StatedInput.checked(normalize, channel_order, classes)
    wanted = Targets.checked(targets, x)
    plan = Audit([], norm, batch_size, seed, effort, targets=wanted, finds_distances=True)
    found = _findings(plan, stated, model, surrogate, x, y, already_normalized=already_normalized)
    assert found.distances is not None
    return found.distances


def audit_as_it_is(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    *,
    eps: float,
    norm: str,
    effort: str,
    seed: int = 0,
    advice: Advice | None = None,
) -> AuditReport:
    """Audit a model that we trained or have checked already, without the check of the input."""
    plan = Audit([eps], norm, seed=seed, effort=effort, advice=advice or Advice())
    return plan.run(model, Chunks(x, y)).reports[0]


def _findings(
    plan: Audit,
    stated: StatedInput,
    model: nn.Module,
    surrogate: nn.Module | None,
    x: Any,
    y: Any,
    *,
    already_normalized: bool,
) -> Findings:
    """Audit the model with the input that the user stated, and record what was audited."""
    statistics = stated.preprocessing.statistics
    if already_normalized and statistics is None:
        raise ValueError("already_normalized=True needs normalize=(mean, std), to undo it.")
    network = as_module(model)
    findings = plan.run(
        stated.prepared(network),
        Chunks(x, y, statistics if already_normalized else None),
        None if surrogate is None else stated.prepared(surrogate),
        partial(stated.check, network),
    )
    provenance = Provenance(
        type(model).__name__,
        weights_digest(network),
        preprocessing_record(network, stated.preprocessing, findings.every_report[0].image_shape),
        plan.effort,
        plan.seed,
        outputs=stated.classes,
    )
    return findings.with_fields(provenance=provenance)
