"""The model to harden, as it is trained and as it is delivered, with its images."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from gccs_adapters.guard import Guarded, preprocessed
from gccs_plugin.torch_guards.devices import is_out_of_memory
from gccs_plugin.torch_guards.gradients import gradient_failure, is_quantised

from ..data import Split
from ..models import OpenedModel, adapter_weights, without_normalisation
from ._given import copied, load
from ._images import Division
from ._layers import Layers
from ._logits import DroppedClasses, Logits

PROBES = 8


class Subject:
    """`model` is a float32 copy to train, from images in [0, 1] to the logits of the kept classes.

    `network` is the user's own, with any adapter unmerged. `publish` gives it the copy's weights.
    """

    def __init__(self, given: OpenedModel, division: Division, device: torch.device) -> None:
        source, self.division, self.device = given.source, division, device
        self.network = source.unmerged().to(device) if source.unmerged else source.network
        self.opened = replace(
            given,
            model=preprocessed(self.network, given.steps),
            data=division.data,
            notes=_notes(given, division.kept),
        )
        self.train = self._labelled(division.data.train)
        self.validation = self._labelled(division.validation)
        self.probe = self.train.sample(PROBES).tensors()[0].to(device)
        with self.refusing("cannot be hardened"):
            self._prepare()
        self.original = self.weights()
        self.publish()

    def _prepare(self) -> None:
        if is_quantised(self.network):
            raise ValueError("it is quantised. Harden its float form")
        network = copied(self.network).float()
        for part in network.modules():
            if isinstance(part, nn.DataParallel):
                part.device_ids = []  # It then only calls its module.
        self._trained = without_normalisation(network)
        adapter = adapter_weights(network)
        self.is_adapter = bool(adapter)
        weights = _unfrozen(network, adapter)
        # A probe in train mode moves batch norm's statistics. An adapter cannot deliver those.
        given = {name: one.clone() for name, one in network.named_buffers()}
        model = preprocessed(network, self.opened.steps)
        self.model = Logits(model, self.probe, keeps_statistics=self.is_adapter)
        for name, buffer in network.named_buffers():
            buffer.copy_(given.get(name, buffer))
        if failure := gradient_failure(Guarded(self.model), self.probe):
            raise ValueError(f"it has no gradient ({failure}). Harden it without that step")
        self._dropped = None
        if len(kept := self.division.kept) < self.opened.mapping.outputs:
            self._dropped = DroppedClasses(self.model, weights, kept, self.probe)
            self._dropped.switch_off()
            self.model.kept = torch.tensor(kept, device=self.device)
        self.layers = Layers.of(self.model, self.probe)
        for weight in weights.values():
            _keep_zeros(weight)

    @contextmanager
    def refusing(self, complaint: str) -> Iterator[None]:
        """For a trial of the user's own network, which may raise anything."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, OSError):
                raise
            cause = " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
            raise ValueError(f"{self.opened.source.name} {complaint}: {cause}.") from error

    def identity(self) -> list[object]:
        """All that training and validation see."""
        digest = hashlib.sha256()
        for images in (self.train, self.validation):
            digest.update(b"".join(one.digest for one in images.facts()))
            digest.update(images.labels.numpy().tobytes())
            digest.update(images[:PROBES].tensors()[0].numpy().tobytes())
        return [self.opened.identity, self.division.kept, digest.hexdigest()]

    def weights(self) -> dict[str, Tensor]:
        layout = torch.contiguous_format
        return {
            name: value.to("cpu", copy=True, memory_format=layout)
            for name, value in self.model.state_dict().items()
            if isinstance(value, Tensor)
        }

    @torch.no_grad()
    def restore(self, weights: dict[str, Tensor]) -> None:
        load(self.model, weights)
        if self._dropped:  # Weight decay wears their bias down.
            self._dropped.switch_off()
        # The pass renews what pruning computes, without the graph that would prevent a copy.
        self.model.to(memory_format=torch.contiguous_format).eval()(self.probe)

    def publish(self) -> None:
        """The copy is left rounded to the types of the user's network."""
        own = without_normalisation(self.network)
        load(own, self._trained.state_dict())
        load(self._trained, own.state_dict())

    def _labelled(self, images: Split) -> Split:
        """By their places among the kept outputs."""
        images = self.opened.prepared(images)
        places = torch.searchsorted(torch.tensor(self.division.kept), images.labels)
        return replace(images, labels=places)


def _unfrozen(network: nn.Module, adapter: dict[str, Tensor]) -> dict[str, Tensor]:
    """An adapter's weights, or else all: the first layers, often frozen, have to change most."""
    in_adapter = {tensor.data_ptr() for tensor in adapter.values()}
    for weight in network.parameters():
        weight.requires_grad_(False)
    weights: dict[str, Tensor] = {
        name: weight.requires_grad_()
        for name, weight in without_normalisation(network).named_parameters()
        if weight.is_floating_point() and (not adapter or weight.data_ptr() in in_adapter)
    }
    if not weights:
        raise ValueError("it has no weights that can be trained. Harden it before it is frozen")
    return weights


def _keep_zeros(weight: Tensor) -> None:
    """They were pruned, unless the whole tensor is still as it was initialised."""
    if (is_zero := weight == 0).any() and not is_zero.all():
        weight.register_hook(lambda gradient: gradient.masked_fill(is_zero, 0))


def _notes(given: OpenedModel, kept: list[int]) -> tuple[str, ...]:
    mapping = given.mapping
    if not (dropped := mapping.outputs - len(kept)):
        return given.notes
    text = (
        f"Classes, {mapping.matching}: {mapping.pairs()}. The {dropped:,} outputs with no "
        "training images are switched off, both before and after."
    )
    return tuple(text if one == str(mapping) else one for one in given.notes)
