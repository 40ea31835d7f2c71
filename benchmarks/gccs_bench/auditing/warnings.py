"""The warnings that say when a robust accuracy may not be real, and what to do about it."""

from collections.abc import Iterator
from dataclasses import dataclass

from gccs_adapters.guard import label_outputs
from gccs_plugin._support.gradients import is_quantised

from ..measures import WarningRecord
from .attacks.gradient import survivors_of_stock_pgd
from .attacks.gradient_free import MEASURING_DRAWS
from .attacks.model import JITTER, ModelUnderAttack
from .attacks.schedule import INDIRECT, MARGIN, PATHS, WHITE_BOX
from .attacks.search import Search
from .diagnosis import Diagnosis, Examination
from .tally import AttackResult, CleanTally

# Each of these thresholds trades missed faults against false alarms on sound models.

# Gradients count as dead if they are zero or not finite on more than this share of the images.
_DEAD_SHARE = 0.02
# Beyond this lead of the top logit, a float32 softmax rounds to 1. The warning needs such a lead on
# more than this share of the images.
_SATURATED_GAP, _SATURATED_SHARE = 17, 0.5
# A model counts as constant if it predicts one class for this share of the images.
_CONSTANT_SHARE = 0.95
# The libraries' PGD misleads if it leaves this much more accuracy than the audit. Sound models
# reach 0.14, because untargeted PGD picks the wrong competing class.
_STOCK_GAP = 0.2
# Gradients count as masked if other attacks succeed on more than this share of the images after the
# gradient attacks. Rough gradients draw no warning unless more than this share is still robust.
_LATE_GAP = 0.02
# A gap between two attacks must also cover this many images, since fewer could be luck.
_LEAST_IMAGES = 3
# An accuracy is near chance within this share of the way from guessing to 100%. It takes this many
# images to tell.
_NEAR_CHANCE, _LEAST_FOR_CHANCE = 0.15, 8
# Gradients mislead if more than this share of the images withstand an attack with no limit.
_UNBOUNDED_SHARE = 0.1
# The images are probably scaled wrongly if no pixel is brighter than this.
_DARK = 0.25


def model_warnings(
    model: ModelUnderAttack, examination: Examination, advice: str
) -> Iterator[WarningRecord]:
    """Yield the warnings about how the model works, which hold at every budget."""
    diagnosis = examination.so_far(examination.budgets[0])
    if model.gradient_failure:
        ran = ""
        if examination.surrogate:
            ran += "the surrogate's gradients and "
        if diagnosis.bypassed:
            ran += "gradients that bypass the non-differentiable steps and "
        yield WarningRecord(
            "no gradient",
            f"the model cannot be differentiated ({model.gradient_failure}), so "
            f"{ran or 'only '}the gradient-free search ran.{advice}",
        )
    elif is_quantised(model.network):
        yield WarningRecord(
            "quantised",
            "gradients do not pass through the quantised layers, so robust accuracy may be "
            f"too high.{advice}",
        )
    elif diagnosis.is_wrong:
        yield WarningRecord(
            "wrong gradients",
            f"over short steps, the gradient misses the outputs' true change "
            f"by {diagnosis.error:.0%} (threshold {diagnosis.WRONG:.0%}). Part of the model is "
            "detached, under no_grad, outside autograd or rounded. The audit tried ways around "
            f"that, but the figure may be too high.{advice}",
        )
    if model.gives_probabilities and not label_outputs(model.network):
        yield WarningRecord(
            "probabilities",
            "the outputs are non-negative and sum to 1 (within 0.001). The audit "
            "attacked their logarithms; toolkits apply a second softmax. Return logits instead.",
        )
    if model.jitter > JITTER:
        consequence = "in another batch, so examples may not repeat. Make it ignore the batch."
        if model.is_random:
            consequence = (
                f"between two calls. The audit averaged {model.draws} draws for each gradient "
                f"(EOT), and reports the expected accuracy over {MEASURING_DRAWS} fresh ones."
            )
        baked = " Was it exported or traced in train mode?" if model.network.is_graph else ""
        yield WarningRecord(
            "random outputs",
            f"the same image's outputs moved by {model.jitter:.2%} of their size "
            f"(threshold {JITTER:.1%}) {consequence}{baked}",
        )
    withstood = examination.withstood_any_change
    if int(withstood.sum()) > _UNBOUNDED_SHARE * len(withstood):
        yield WarningRecord(
            "unbounded eps",
            f"{int(withstood.sum())} of {len(withstood)} images (threshold {_UNBOUNDED_SHARE:.0%}) "
            "withstood gradient attacks that could change every pixel at will. The gradients "
            f"mislead.{advice}",
        )


def clean_warnings(
    tally: CleanTally, advice: str, *, seem_unnormalised: bool
) -> Iterator[WarningRecord]:
    """Yield the warnings about the clean images, and about the model's outputs for them."""
    if tally.abstains:
        yield WarningRecord(
            "abstentions",
            f"the model abstains on {(tally.predictions < 0).float().mean():.1%} of the clean "
            "images. An abstention counts as an error, so an untargeted attack succeeds as soon "
            "as it forces one.",
        )
    saturated = int((tally.top_gaps > _SATURATED_GAP).sum()) / len(tally.labels)
    if saturated > _SATURATED_SHARE:
        yield WarningRecord(
            "saturated softmax",
            f"on {saturated:.0%} of the images (threshold "
            f"{_SATURATED_SHARE:.0%}) the top logit leads by more than {_SATURATED_GAP}, where "
            "cross-entropy's gradient rounds away. Libraries' attacks will overrate this model.",
        )
    usual = int(tally.predictions.mode().values)
    share = float((tally.predictions == usual).float().mean())
    others = tally.correct[tally.labels != usual]
    if share >= _CONSTANT_SHARE and len(others) and others.float().mean() < 0.5:
        yield WarningRecord(
            "constant prediction",
            f"the model says class {usual} for {share:.0%} of the images "
            f"(threshold {_CONSTANT_SHARE:.0%}), so its accuracy is that class's frequency, not "
            "robustness. Check the training and the input scaling.",
        )
    clean, chance = float(tally.correct.float().mean()), 1 / tally.num_classes
    if len(tally.labels) >= _LEAST_FOR_CHANCE and clean < chance + _NEAR_CHANCE * (1 - chance):
        yield WarningRecord(
            "near chance",
            f"clean accuracy is {clean:.1%}, where guessing gives {chance:.1%}. The "
            f"model may be untrained or made for other images, or need {advice}.",
        )
    if tally.brightest <= _DARK:
        yield WarningRecord(
            "narrow range",
            f"the brightest pixel is {tally.brightest:.3g} on a scale of 0 to 1, so "
            "the images are nearly black and eps is large beside them. Were they divided by 255 "
            "twice, or are they 12 bits stored in 16?",
        )
    if seem_unnormalised:
        yield WarningRecord(
            "not normalised",
            "already_normalized=True, but every value lies in [0, 1]. If the "
            "images are raw, the model saw them without its normalisation.",
        )


def spared_by_stock_pgd(search: Search) -> int:
    """Count the images on which the audit succeeds and plain PGD fails, or 0 if too few matter."""
    broken = (search.attacked & ~search.still_robust).nonzero().squeeze(1)
    least = _STOCK_GAP * len(search.still_robust)
    matters = len(broken) >= _LEAST_IMAGES and len(broken) > least
    model = search.model
    is_unusual = model.gradient_failure or model.is_random or model.aim.is_targeted
    applies = not (is_unusual or search.norm.is_sparse)
    return survivors_of_stock_pgd(search, broken, least) if matters and applies else 0


def roughness_warnings(
    search: Search, diagnosis: Diagnosis, advice: str
) -> Iterator[WarningRecord]:
    """Warn of rough gradients, unless too few images are left for them to matter."""
    if diagnosis.is_rough and not diagnosis.is_wrong and search.survived.float().mean() > _LATE_GAP:
        yield WarningRecord(
            "rough gradients",
            f"over a step of {diagnosis.step * 255:.2g}/255, the gradient's "
            f"error is {diagnosis.roughness:.1f} times the outputs' true change (threshold "
            f"{diagnosis.ROUGH}), as with fine ripples. The audit also averaged it over nearby "
            f"points, but the figure may be too high.{advice}",
        )


def attack_warnings(result: AttackResult, advice: str) -> Iterator[WarningRecord]:
    """Yield the warnings that come from how the attacks fared at one budget."""
    tally, total = result.counts, len(result.survived)
    dead = tally.without_gradient / max(1, tally.attacked)
    if dead > _DEAD_SHARE:
        yield WarningRecord(
            "dead gradients",
            f"the gradient is zero or not finite on {dead:.0%} of the attacked "
            f"images (threshold {_DEAD_SHARE:.0%}), so gradient attacks cannot test them." + advice,
        )
    if elsewhere := tally.broken_by.get(PATHS):
        yield WarningRecord(
            "several paths",
            "the model chooses a path by its input, and attacks on the paths that it had not taken "
            f"succeeded on {elsewhere / total:.1%} of the images. Attacks that follow its own "
            "gradient alone overstate its robustness.",
        )
    if MARGIN not in tally.left_after:  # No gradient attack ran.
        return
    missed = sum(tally.broken_by.get(stage, 0) for stage in INDIRECT)
    if missed >= _LEAST_IMAGES and missed / total > _LATE_GAP:
        yield WarningRecord(
            "black box wins",
            f"attacks that avoid the model's own gradient succeeded on "
            f"{missed / total:.1%} of the images (threshold {_LATE_GAP:.0%}) after "
            f"{', '.join(WHITE_BOX)} had "
            "failed. The gradients are masked, and the true figure may be lower still: design an "
            "attack for this defense.",
        )
    spared = tally.spared_by_stock_pgd
    if spared >= _LEAST_IMAGES and spared / total > _STOCK_GAP:
        yield WarningRecord(
            "stock PGD misleads",
            f"PGD-20 on cross-entropy leaves {100 * spared / total:.1f} "
            f"points more accuracy than the audit (threshold {100 * _STOCK_GAP:.0f}). Quote the "
            "audit's robust accuracy, and not PGD's.",
        )


@dataclass(frozen=True)
class Advice:
    """Says what to do about misleading gradients, and what a weak model may need."""

    on_gradients: str = "Pass a smooth version of the model as surrogate=."
    on_input: str = (
        "an unusual normalisation (normalize=, or --mean and --std) or another class order "
        "(classes=, or --classes)"
    )


# A table takes no surrogate, but its user has the model's code.
TABLE_ADVICE = Advice(
    "If a step has no gradient, give it one, as in x + (step(x.detach()) - x).detach(). An attack "
    "of your own can count towards the robust accuracy, as --attacks module:function.",
    "more --epochs; a --checkpoint may need --mean and --std, or --classes",
)
