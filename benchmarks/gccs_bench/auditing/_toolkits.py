"""Offers the audit as an attack of torchattacks or of ART, which are imported only when used."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gccs_adapters.guard import Guarded, preprocessed
from gccs_adapters.toolkits import import_torchattacks
from gccs_plugin.arguments.checks import describe
from gccs_plugin.preprocessing.steps import Preprocessing
from gccs_plugin.torch_guards.memory import BatchSize

from ._audit import Audit
from ._batches import Chunks
from ._targets import Targets
from .attacks.schedule import DEFAULT_EFFORT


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
            wanted = Targets.checked(targets)
            plan = Audit([self.eps], self.norm, batch_size, seed, self.effort, targets=wanted)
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
            wanted = Targets.checked(targets)
            return Audit([budget], self.norm, batch_size, seed, self.effort, targets=wanted)

    return AuditAttack()


def _indices(y: np.ndarray, cut: float) -> np.ndarray:
    """Return class indices. A single column that holds none means class 1 above `cut`."""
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
