"""Signs that a robustness figure is not real. Each warning starts with its name and a colon."""

from collections.abc import Iterator

from gccs_plugin.common.norms import Norm

from ._cascade import GRADIENT_FREE, LONG, TRANSFER, WHITE_BOX
from ._gradient import ascend_margin, survivors_of_stock_pgd
from ._model import ModelUnderAttack
from ._search import Search

_DEAD_SHARE = 0.02
_SATURATED_GAP, _SATURATED_SHARE = 17, 0.5
_JITTER = 1e-3
_CONSTANT_SHARE = 0.95
_STOCK_GAP = 0.2  # Sound models reach 0.14, because untargeted PGD picks the wrong rival.
_LATE_GAP = 0.02
_LEAST_IMAGES = 3
_UNBOUNDED_SAMPLE, _UNBOUNDED_SHARE, _UNBOUNDED_STEPS = 16, 0.1, 20


def model_warnings(model: ModelUnderAttack, norm: Norm) -> Iterator[str]:
    """Those that do not depend on eps."""
    if model.gradient_failure:
        yield (
            f"no gradient: the model cannot be differentiated ({model.gradient_failure}), so "
            "only the gradient-free search ran. Pass a differentiable version as surrogate=."
        )
    if model.gives_probabilities:
        yield (
            "probabilities: the outputs are non-negative and sum to 1 (within 0.001). The audit "
            "attacked their logarithms; toolkits apply a second softmax. Return logits instead."
        )
    saturated = float((model.top_gap > _SATURATED_GAP).float().mean())
    if saturated > _SATURATED_SHARE:
        yield (
            f"saturated softmax: on {saturated:.0%} of the images (threshold "
            f"{_SATURATED_SHARE:.0%}) the top logit leads by more than {_SATURATED_GAP}, where "
            "cross-entropy's gradient rounds away. Do not quote stock attacks for this model."
        )
    if model.jitter > _JITTER:
        yield (
            f"random outputs: the same image's outputs moved by {model.jitter:.2%} of their size "
            f"(threshold {_JITTER:.1%}) in another batch, so examples may not repeat. Fix the "
            "randomness, or attack the average of many draws (EOT)."
        )
    usual = int(model.predictions.mode().values)
    share = float((model.predictions == usual).float().mean())
    others = model.correct[model.y != usual]
    if share >= _CONSTANT_SHARE and len(others) and others.float().mean() < 0.5:
        yield (
            f"constant prediction: the model says class {usual} for {share:.0%} of the images "
            f"(threshold {_CONSTANT_SHARE:.0%}), so its accuracy is that class's frequency, not "
            "robustness. Check the training and the input scaling."
        )
    if not model.gradient_failure:
        yield from _unbounded(model, norm)


def _unbounded(model: ModelUnderAttack, norm: Norm) -> Iterator[str]:
    search = Search(model, norm.diameter(model.x[0].numel()), norm)
    sample = search.rows()[:_UNBOUNDED_SAMPLE]
    for first_step in (0.25, 1.0, 0.1):
        ascend_margin(
            search, sample[search.standing[sample]], _UNBOUNDED_STEPS, first_step=first_step
        )
    left = int(search.standing[sample].sum())
    if left > _UNBOUNDED_SHARE * len(sample):
        yield (
            f"unbounded eps: {left} of {len(sample)} images (threshold {_UNBOUNDED_SHARE:.0%}) "
            "withstood gradient attacks that could change every pixel at will. The gradients "
            "mislead: pass a smooth version of the model as surrogate=."
        )


def search_warnings(search: Search) -> Iterator[str]:
    """Those that come from how the attacks fared at one eps."""
    total = len(search.standing)
    dead = int(search.without_gradient.sum()) / max(1, int(search.attacked.sum()))
    if dead > _DEAD_SHARE:
        yield (
            f"dead gradients: the gradient is zero or not finite on {dead:.0%} of the attacked "
            f"images (threshold {_DEAD_SHARE:.0%}), so gradient attacks cannot test them. Pass a "
            "smooth version of the model as surrogate=."
        )
    if search.model.gradient_failure:
        return
    late = search.broken_by.get(LONG, 0)
    if late >= _LEAST_IMAGES and late / total > _LATE_GAP:
        yield (
            f"flat margins: {late / total:.1%} of the images (threshold {_LATE_GAP:.0%}) fell only "
            "to long runs, after short ones had made little headway. Finding such examples takes "
            "luck, so the true figure may be lower still: repeat with other seeds, and run "
            "AutoAttack too."
        )
    missed = sum(search.broken_by.get(stage, 0) for stage in (TRANSFER, GRADIENT_FREE))
    if missed >= _LEAST_IMAGES and missed / total > _LATE_GAP:
        yield (
            f"black box wins: gradient-free or transferred attacks broke {missed / total:.1%} of "
            f"the images (threshold {_LATE_GAP:.0%}) after {', '.join(WHITE_BOX)} had "
            "failed. The gradients are masked, and the true figure may be lower still: design an "
            "attack for this defense."
        )
    broken = (search.attacked & ~search.standing).nonzero().squeeze(1)
    if len(broken) >= _LEAST_IMAGES and len(broken) / total > _STOCK_GAP:
        spared = survivors_of_stock_pgd(search, broken)
        if spared >= _LEAST_IMAGES and spared / total > _STOCK_GAP:
            yield (
                f"stock PGD misleads: PGD-20 on cross-entropy leaves {100 * spared / total:.1f} "
                f"points more than the worst case (threshold {100 * _STOCK_GAP:.0f}). Quote the "
                "worst case, not PGD."
            )
