"""The model to harden, with its training, validation and test images."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from gccs_adapters.guard import Guarded, under_attack
from gccs_plugin.torch_guards.gradients import is_quantised
from gccs_plugin.torch_guards.weights import load_weights

from ..auditing import AuditedModel, ModelUnderAttack
from ..data import TEST, ImageRecord, Split, load_dataset, with_validation, without_trained_on
from ..experiment import HardenCommand
from ..models import (
    ModelOptions,
    OpenedModel,
    hardened_checkpoint,
    open_model,
    without_normalisation,
)

# Fewer validation images say little, and more are taken from a small training set.
_VALIDATION_SHARE, _LEAST_VALIDATION, _MOST_VALIDATION, _MOST_SHARE = 0.1, 50, 1000, 0.2
_PROBES = 8


class _Logarithm(nn.Module):
    def forward(self, probabilities: Tensor) -> Tensor:
        return probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log()


class Subject:
    """`model` takes images in [0, 1] and gives logits. Training it changes the user's `network`."""

    def __init__(self, options: HardenCommand, device: torch.device) -> None:
        stated, self.device = ModelOptions.of(options), device
        choices = stated.file_format_for(options.target)
        data = load_dataset(options.dataset, options.data_dir, choices=choices, purpose="hardening")
        data = with_validation(data, options, "hardening")
        data = without_trained_on(data, options.trained_on, options.data_dir)
        self.opened = opened = open_model(options.target, stated, data, device)
        unseen, notes, warnings = opened.unseen()
        sample = unseen.sample(options.attack_images)
        audited = AuditedModel.of(opened, sample, notes, warnings, unseen)
        self.audited = replace(audited, notes=[*audited.notes, *_remarks(opened)])
        self.network = without_normalisation(opened.source.network)
        self.test = opened.prepared(unseen)
        self.has_unseen_validation = data.validation is not None and not options.hold_out
        images = _sampled(data.train, options.train_images)
        splits = (images, data.validation) if data.validation else self._with_validation(images)
        self.train, self.validation = map(opened.prepared, splits)
        self.model = self._trainable()
        self._dtypes = {name: value.dtype for name, value in self._state().items()}
        self.network.float()
        self.original = self.weights()

    def identity(self) -> list[object]:
        """All that training and validation see."""
        digest = hashlib.sha256()
        for images in (self.train, self.validation):
            digest.update(b"".join(one.digest for one in images.facts()))
            digest.update(images.labels.numpy().tobytes())
            digest.update(images[:_PROBES].tensors()[0].numpy().tobytes())
        return [self.opened.identity, digest.hexdigest()]

    def weights(self) -> dict[str, Tensor]:
        """Under the keys, and in the types, of the user's own network."""
        layout = torch.contiguous_format
        return {
            name: value.to("cpu", self._dtypes[name], copy=True, memory_format=layout)
            for name, value in self._state().items()
        }

    def restore(self, weights: dict[str, Tensor]) -> None:
        load_weights(self.network, self.network.state_dict() | weights)
        self.opened.model.to(memory_format=torch.contiguous_format).eval()
        self.model.eval()

    def checkpoint(self) -> bytes:
        """For a model that came as one of this project's checkpoints."""
        trained_on = ImageRecord.of(self.train, self.validation)
        source = Path(self.opened.target).expanduser()
        return hardened_checkpoint(source, self.opened.source.network, trained_on)

    def _state(self) -> dict[str, Tensor]:
        state = self.network.state_dict()
        return {name: value for name, value in state.items() if isinstance(value, Tensor)}

    def _with_validation(self, images: Split) -> tuple[Split, Split]:
        """Images that the model is known not to have seen are the best judges."""
        wanted = min(max(_VALIDATION_SHARE * len(images), _LEAST_VALIDATION), _MOST_VALIDATION)
        wanted = min(wanted, _MOST_SHARE * len(images))
        origin = self.opened.source.origin
        record = origin.trained_on if origin else None
        fresh = images[~record.recognises(images)] if record else images[:0]
        if len(images) > len(fresh) >= wanted:
            self.has_unseen_validation = True
            validation = fresh.sample(max(1, round(wanted)))
            return images[~images.has_twin_in(validation)], validation
        return images.hold_out(wanted / len(images))

    def _trainable(self) -> nn.Module:
        name = self.opened.source.name
        weights = [weight for weight in self.network.parameters() if weight.is_floating_point()]
        if is_quantised(self.network) or not weights:
            raise ValueError(f"{name} has no weights that can be trained. Harden its float form.")
        with under_attack(self.opened.model, seed=0) as guarded:
            probe = ModelUnderAttack(guarded, *self.validation.sample(_PROBES).tensors(), _PROBES)
        if probe.gradient_failure:
            raise ValueError(
                f"{name} cannot be trained, since it has no gradient ({probe.gradient_failure}). "
                "Harden the network without that step."
            )
        for weight in weights:  # The first layers, which are often frozen, have to change most.
            weight.requires_grad_()
        model = Guarded(self.opened.model)
        return nn.Sequential(model, _Logarithm()) if probe.gives_probabilities else model


def _sampled(images: Split, count: int | None) -> Split:
    if count and count > len(images):
        raise ValueError(f"--train-images is {count:,}; there are only {len(images):,}.")
    return images.sample(count) if count else images


def _remarks(opened: OpenedModel) -> Iterator[str]:
    data = opened.data
    if TEST not in data.stated_splits:
        yield f"A fifth of {data.name} is held out as test images."
    if opened.mapping.outputs > len(data.class_names):
        yield "The model will forget the classes that the data has no images of."
