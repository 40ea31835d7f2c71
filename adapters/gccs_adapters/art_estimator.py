"""ART's PyTorch estimator and PGD, on any device, with separate losses to train and attack."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from art.attacks.evasion import ProjectedGradientDescentPyTorch
from art.estimators.classification import PyTorchClassifier
from torch import Tensor, nn
from typing_extensions import override

from gccs_plugin import GCCSClassifier
from gccs_plugin._support.networks import placement


class TrainingLoss(nn.CrossEntropyLoss):
    """Presents any loss as a CrossEntropyLoss, for which ART passes class indices."""

    def __init__(self, loss: nn.Module) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, z: Tensor, labels: Tensor) -> Tensor:
        return self.loss(z, labels)


class AnyDevicePGD(ProjectedGradientDescentPyTorch):
    """Runs ART's PGD, with a projection that also works on devices without float64."""

    @staticmethod
    def _projection(values: Tensor, *arguments: Any, **options: Any) -> Tensor:
        """Project on the CPU unless this is CUDA, since ART uses float64 and MPS lacks it."""
        there = values if values.is_cuda else values.cpu()
        projected = ProjectedGradientDescentPyTorch._projection(there, *arguments, **options)
        return projected.to(values.device)


class Estimator(PyTorchClassifier):
    """Adapts ART's classifier so that it keeps the model's device, mode and gradients."""

    _loss: nn.Module
    _model: nn.Module

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # ART lists a model's children as its layers, and here those are only our wrappers.
        name = "model.backbone" if isinstance(self.model.model, GCCSClassifier) else "model"
        children = self.model.get_submodule(name).named_children()
        self._layer_names = [f"{name}.{child}" for child, _ in children]

    @property
    def _device(self) -> torch.device:
        """Return the model's own device. ART would move the model to one of its choosing."""
        return placement(self._model)[0]

    @_device.setter
    def _device(self, chosen: torch.device) -> None:
        self.__dict__["_device"] = chosen  # Pickling expects it.

    @property
    def is_rnn(self) -> bool:
        """Return False, since ART would attack a recurrent model in train mode for cuDNN's sake."""
        return False

    @is_rnn.setter
    def is_rnn(self, _found: bool) -> None:
        pass

    @override
    def loss_gradient(self, x: Any, y: Any, training_mode: bool = False, **options: Any) -> Any:
        with self._attack_loss():
            return super().loss_gradient(x, y, training_mode, **options)

    def compute_loss(self, x: Any, y: Any, reduction: str = "none", **options: Any) -> Any:
        with self._attack_loss():
            return super().compute_loss(x, y, reduction, **options)

    def reduce_labels(self, y: Any) -> Any:
        # ART takes the argmax of class indices too, or casts them to float.
        if y.ndim == 1:
            return y.long() if isinstance(y, Tensor) else y.astype(np.int64)
        return super().reduce_labels(y)

    def clone_for_refitting(self) -> "Estimator":
        if self._optimizer is None:
            raise ValueError("clone_for_refitting needs to_art(..., optimizer=).")
        model, kind = copy.deepcopy(self.model), type(self._optimizer)
        # AdamW's defaults hold an option that its constructor does not take.
        accepted = inspect.signature(kind).parameters
        options = {key: value for key, value in self._optimizer.defaults.items() if key in accepted}
        settings = self.get_params() | {
            "model": model,
            "optimizer": kind(model.parameters(), **options),
        }
        clone = Estimator(**settings)
        clone.reset()
        return clone

    def _apply_preprocessing(self, *arguments: Any, **options: Any) -> Any:
        for operation in self.preprocessing_operations:
            operation._device = self._device
        return super()._apply_preprocessing(*arguments, **options)

    def _make_model_wrapper(self, model: nn.Module) -> nn.Module:
        wrapper = super()._make_model_wrapper(model)
        wrapper.zero_grad = model.zero_grad  # ART's own would clear the caller's gradients.
        return wrapper

    @contextmanager
    def _attack_loss(self) -> Iterator[None]:
        """Use summed cross-entropy, so that an image's gradient does not depend on its batch."""
        training_loss, self._loss = self._loss, nn.CrossEntropyLoss(reduction="sum")
        try:
            yield
        finally:
            self._loss = training_loss
