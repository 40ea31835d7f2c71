"""The audit's Python functions, and the audit as an attack of torchattacks or of ART."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from gccs_adapters.guard import Guarded, as_module, preprocessed
from gccs_adapters.memory import BatchSize
from gccs_adapters.toolkits import import_torchattacks
from gccs_plugin._support.checks import describe
from gccs_plugin._support.preprocessing import Preprocessing, Statistics

from ..storage.records import weights_digest
from .attacks.schedule import DEFAULT_EFFORT
from .audit import Audit
from .images import Chunks, for_each_image
from .input_check import StatedInput
from .reports import AuditReport, DistanceReport, Provenance, preprocessing_record
from .saving import Findings
from .warnings import Advice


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
    stated = StatedInput(normalize, channel_order, classes, already_normalized)
    plan = Audit([eps], norm, batch_size, seed, effort, targets, surrogate)
    return _findings(plan, stated, model, x, y).reports[0]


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
    stated = StatedInput(normalize, channel_order, classes, already_normalized)
    plan = Audit(budgets, norm, batch_size, seed, effort, targets, surrogate)
    return _findings(plan, stated, model, x, y).reports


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
    stated = StatedInput(normalize, channel_order, classes, already_normalized)
    plan = Audit([], norm, batch_size, seed, effort, targets, surrogate, finds_distances=True)
    found = _findings(plan, stated, model, x, y)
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
    """Audit a model that was trained or checked here already, without checking its input."""
    plan = Audit([eps], norm, seed=seed, effort=effort, advice=advice or Advice())
    return plan.run(model, Chunks(x, y)).reports[0]


def _findings(plan: Audit, stated: StatedInput, model: nn.Module, x: Any, y: Any) -> Findings:
    """Audit the model with the input that the user stated, and record what was audited."""
    if plan.targets is not None and isinstance(x, Tensor) and x.ndim:
        for_each_image(plan.targets, len(x))  # A wrong number should not wait for the attacks.
    if plan.surrogate is not None:
        plan.surrogate = stated.prepared(plan.surrogate)
    network = as_module(model)
    chunks = Chunks(x, y, stated.preprocessing.statistics if stated.already_normalized else None)
    findings = plan.run(stated.prepared(network), chunks, partial(stated.check, network))
    provenance = Provenance(
        type(model).__name__,
        weights_digest(network),
        preprocessing_record(network, stated.preprocessing, findings.every_report[0].image_shape),
        plan.effort,
        plan.seed,
        outputs=stated.outputs,
    )
    return Findings([replace(report, provenance=provenance) for report in findings.every_report])


def as_torchattack(
    model: nn.Module,
    *,
    eps: float,
    norm: str = "linf",
    batch_size: int | None = None,
    seed: int = 0,
    effort: str = DEFAULT_EFFORT,
) -> Any:
    """Return a torchattacks `Attack` that gives the audit's strongest example for each image.

    It has the toolkit's targeted modes and `set_normalization_used`, and leaves the model as it
    is. It can join other attacks on the same `model` in a `MultiAttack`. After a call, its `report`
    holds that batch's `AuditReport`.
    """
    Audit([eps], norm, batch_size, seed, effort)  # This checks the arguments now.

    class AuditAttack(import_torchattacks().attack.Attack):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__("GCCSAudit", Guarded(model))
            self.eps, self.norm, self.effort = eps, norm, effort
            self.supported_mode = ["default", "targeted"]
            self.set_model(model)  # MultiAttack wants all its attacks to hold the same object.

        def __call__(self, *arguments: Any, **options: Any) -> Any:
            with _guarding(self):
                return super().__call__(*arguments, **options)

        def save(self, *arguments: Any, **options: Any) -> Any:
            with _guarding(self):
                return super().save(*arguments, **options)

        def forward(self, images: Tensor, labels: Tensor) -> Tensor:
            images, labels, network = images.to(self.device), labels.to(self.device), self.model
            if used := self.normalization_used:
                statistics = used["mean"].flatten().tolist(), used["std"].flatten().tolist()
                network = preprocessed(network, Preprocessing.given(statistics))
            targets = None
            if self.targeted:
                targets = self.get_target_label(images, labels)
                labels = self.get_output_with_eval_nograd(images).argmax(dim=1)
            plan = Audit([self.eps], self.norm, batch_size, seed, self.effort, targets)
            self.report = plan.run(network, Chunks(images, labels)).reports[0]
            return self.report.adversarial

    return AuditAttack()


@contextmanager
def _guarding(attack: Any) -> Iterator[None]:
    """Guard the model while torchattacks runs, since it sets the mode and expects plain logits."""
    given = attack.model
    attack.model = Guarded(given)
    try:
        yield
    finally:
        attack.model = given


def as_art_attack(
    classifier: Any,
    *,
    eps: float,
    norm: str = "linf",
    targeted: bool = False,
    batch_size: int | None = None,
    seed: int = 0,
    effort: str = DEFAULT_EFFORT,
) -> Any:
    """Return an ART `EvasionAttack` that gives the audit's strongest example for each image.

    The classifier's preprocessing and preprocessing defences are attacked with its model. As in
    ART, `eps` is on the scale of its `clip_values`, and `y` is one-hot or indices, holds the
    targets if `targeted`, and defaults to the predictions. After `generate`, the attack's `report`
    holds the `AuditReport`.
    """
    from art.attacks import EvasionAttack
    from art.estimators.classification import PyTorchClassifier

    if not isinstance(classifier, PyTorchClassifier):
        raise TypeError(f"as_art_attack needs ART's PyTorchClassifier; got {describe(classifier)}.")
    network = _ArtPipeline(classifier)

    class AuditAttack(EvasionAttack):
        attack_params = [*EvasionAttack.attack_params, "eps", "norm", "targeted", "effort"]  # noqa: RUF012
        _estimator_requirements = (PyTorchClassifier,)

        def __init__(self) -> None:
            super().__init__(estimator=classifier)
            self.eps, self.norm, self.targeted, self.effort = eps, norm, targeted, effort
            self._check_params()

        def generate(
            self, x: np.ndarray, y: np.ndarray | None = None, **options: Any
        ) -> np.ndarray:
            if any(value is not None for value in options.values()):
                raise ValueError(f"The audit does not take {', '.join(options)}.")
            if y is None and self.targeted:
                raise ValueError("A targeted attack needs the targets, as y.")
            batch = BatchSize.for_images(x.shape[1:], batch_size or 128)
            scores = batch.retry(lambda: classifier.predict(x, batch_size=batch.size))
            predictions = _indices(scores, cut=0)
            given = predictions if y is None else _indices(np.asarray(y), cut=0.5)
            plan = self._plan(given if self.targeted else None)
            chunks = Chunks(network.as_images(x), predictions if self.targeted else given)
            self.report = plan.run(network, chunks).reports[0]
            return network.as_input(self.report.adversarial).cpu().numpy().astype(x.dtype)

        def _check_params(self) -> None:
            self._plan(None)

        def _plan(self, targets: np.ndarray | None) -> Audit:
            budget = float(self.eps) / (1 if self.norm == "l0" else network.width)
            return Audit([budget], self.norm, batch_size, seed, self.effort, targets)

    return AuditAttack()


def _indices(y: np.ndarray, cut: float) -> np.ndarray:
    """Return class indices from scores or labels. A single score means class 1 above `cut`."""
    if y.ndim == 2 and y.shape[1] > 1:
        return y.argmax(axis=1)
    return y.ravel() if cut and (y == y.round()).all() else (y.ravel() > cut).astype(np.int64)


class _ArtPipeline(nn.Module):
    """Runs an ART classifier with its preprocessing, on N×C×H×W images in [0, 1]."""

    def __init__(self, classifier: Any) -> None:
        super().__init__()
        low, high = (0, 1) if classifier.clip_values is None else classifier.clip_values
        if np.ndim(low) or len(classifier.input_shape) != 3:
            raise ValueError(
                "as_art_attack needs a classifier of images with one range for all channels; got "
                f"input_shape={classifier.input_shape} and clip_values={classifier.clip_values}."
            )
        self.model, self.channels_first = classifier.model, classifier.channels_first
        self.low, self.width = float(low), float(high - low)
        self.steps = [step for step in classifier.preprocessing_operations if step.apply_predict]

    def as_images(self, x: np.ndarray) -> Tensor:
        images = (torch.tensor(x, dtype=torch.float32) - self.low) / self.width
        return images if self.channels_first else images.permute(0, 3, 1, 2)

    def as_input(self, images: Tensor) -> Tensor:
        x = images * self.width + self.low
        return x if self.channels_first else x.permute(0, 2, 3, 1).contiguous()

    def forward(self, images: Tensor) -> Tensor:
        from art.defences.preprocessor.preprocessor import PreprocessorPyTorch

        x = self.as_input(images)
        for step in self.steps:
            if isinstance(step, PreprocessorPyTorch):
                x = step.forward(x)[0]
            else:
                x = torch.from_numpy(step(x.detach().cpu().numpy())[0]).to(images)
        return self.model(x)
