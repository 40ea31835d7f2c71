"""The copy of the user's model that hardening trains, with its images."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn

from gccs_adapters.guard import Guarded, preprocessed
from gccs_plugin.torch_guards.devices import is_out_of_memory
from gccs_plugin.torch_guards.gradients import gradient_failure, is_quantised
from gccs_plugin.torch_guards.memory import BatchSize

from ..data import ImageRecord, Split, write_sketches
from ..models import OpenedModel, adapter_weights, without_normalisation
from ._given import copied, load
from ._images import HardeningSplits
from ._layers import find_head
from ._logits import DroppedClasses, Logits

_PROBES = 8


class TrainableCopy:
    """A float32 copy of the user's model, prepared for training.

    Attributes:
        model: The copy, which maps images in [0, 1] to the logits of the kept classes.
        network: The user's own network, with any adapter unmerged. It is the one that is exported.
        original: The weights that the copy started with.
        head: The name of the copy's last layer, or None if its layers cannot be seen.
        probe: A few training images, on the device.
    """

    def __init__(self, given: OpenedModel, splits: HardeningSplits, device: torch.device) -> None:
        source, self.splits, self.device = given.source, splits, device
        self.network = source.unmerged().to(device) if source.unmerged else source.network
        self.opened = replace(
            given,
            model=preprocessed(self.network, given.steps),
            data=splits.data,
            notes=_notes(given, splits.kept),
        )
        self.train = self._labelled(splits.data.train)
        self.validation = self._labelled(splits.validation)
        self.probe = self.train.sample(BatchSize(_PROBES).size).tensors()[0].to(device)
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
        given = {name: buffer.clone() for name, buffer in network.named_buffers()}
        model = preprocessed(network, self.opened.steps)
        self.model = Logits(model, self.probe, keeps_statistics=self.is_adapter)
        for name, buffer in network.named_buffers():
            buffer.copy_(given.get(name, buffer))
        if failure := gradient_failure(Guarded(self.model), self.probe):
            raise ValueError(f"it has no gradient ({failure}). Harden it without that step")
        self._dropped = None
        if len(kept := self.splits.kept) < self.opened.mapping.outputs:
            self._dropped = DroppedClasses(self.model, weights, kept, self.probe)
            self._dropped.switch_off()
            self.model.kept = torch.tensor(kept, device=self.device)
        self.head = find_head(self.model, self.probe)
        for weight in weights.values():
            _keep_zeros(weight)

    @property
    def dropped_names(self) -> list[str]:
        """The names of the classes that are switched off."""
        kept = set(self.splits.kept)
        return [name for index, name in enumerate(self.opened.output_names) if index not in kept]

    @cached_property
    def image_records(self) -> tuple[ImageRecord, ImageRecord]:
        """The records of the training and the validation images, which later audits leave out."""
        splits = self.splits
        trained_on = ImageRecord.of(*filter(None, [splits.data.train, splits.stated]))
        return trained_on, ImageRecord.of(splits.validation)

    def write_sketches_beside(self, out: Path) -> None:
        """Write the sketches by which later audits know resized copies of those images."""
        splits, seen = self.splits, self.opened.source.seen
        used = splits.data.train, splits.stated, splits.validation
        write_sketches(out, splits.data, *used, earlier=seen.sketches if seen else ())

    @contextmanager
    def refusing(self, complaint: str) -> Iterator[None]:
        """Turn whatever the user's network raises in a trial into one clear error."""
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, OSError):
                raise
            cause = " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
            raise ValueError(f"{self.opened.source.name} {complaint}: {cause}.") from error

    def identity(self) -> list[object]:
        """Return all that training and validation depend on, as a key for the work store."""
        digest = hashlib.sha256()
        for images in (self.train, self.validation):
            digest.update(b"".join(facts.digest for facts in images.facts()))
            digest.update(images.labels.numpy().tobytes())
            digest.update(images[:_PROBES].tensors()[0].numpy().tobytes())
        return [self.opened.identity, self.splits.kept, digest.hexdigest()]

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
        """Give the user's network the copy's weights, and round the copy to the same types."""
        own = without_normalisation(self.network)
        load(own, self._trained.state_dict())
        load(self._trained, own.state_dict())

    def _labelled(self, images: Split) -> Split:
        """Prepare the images, and label them by their places among the kept outputs."""
        images = self.opened.prepared(images)
        places = torch.searchsorted(torch.tensor(self.splits.kept), images.labels)
        return replace(images, labels=places)


def _unfrozen(network: nn.Module, adapter: dict[str, Tensor]) -> dict[str, Tensor]:
    """Unfreeze and return the adapter's weights, or all weights if there is no adapter.

    The first layers are often frozen, yet they have to change most.
    """
    in_adapter = {tensor.data_ptr() for tensor in adapter.values()}
    for weight in network.parameters():
        weight.requires_grad = False
    weights: dict[str, Tensor] = {
        name: weight.requires_grad_()
        for name, weight in without_normalisation(network).named_parameters()
        if weight.is_floating_point() and (not adapter or weight.data_ptr() in in_adapter)
    }
    if not weights:
        raise ValueError("it has no weights that can be trained. Harden it before it is frozen")
    return weights


def _keep_zeros(weight: Tensor) -> None:
    """Keep pruned weights at zero. A tensor that is all zero was initialised so, not pruned."""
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
    return tuple(text if note == str(mapping) else note for note in given.notes)
