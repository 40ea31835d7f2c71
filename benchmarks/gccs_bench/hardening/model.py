"""The trainable copy of a user's model, with its logits, its last layer and its dropped classes."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from typing_extensions import override

from gccs_adapters.gradients import gradient_failure
from gccs_adapters.guard import Guarded, preprocessed, seeded
from gccs_adapters.memory import BatchSize, is_out_of_memory
from gccs_plugin._support.gradients import call_without_checkpoints, is_quantised
from gccs_plugin._support.networks import in_mode, logits_in, set_mode

from ..data.dataset import Split
from ..data.image_record import ImageRecord, write_sketches
from ..models.checkpoints import without_normalisation
from ..models.opening import OpenedModel
from ..models.published import adapter_weights
from .sources import HardeningSplits, copied, load


def find_head(model: nn.Module, probe: Tensor) -> str | None:
    """Return the name of the layer whose input is the features, or None if no layer can be seen.

    That is the last layer to run that makes the outputs in both modes, from an input that can
    learn. A scripted or exported graph shows no layers.
    """
    model = copied(model)  # A pass in train mode moves batch norm's statistics.
    # A reentrant checkpoint hides its layers, and shows only on images that have a gradient.
    call_without_checkpoints(model.train(), probe.clone().requires_grad_())
    in_eval, in_training = (_layer_inputs(model.train(mode), probe) for mode in (False, True))
    for name, features in reversed(in_training.items()):
        fits = name in in_eval and in_eval[name].shape == features.shape and features.requires_grad
        if fits and all(_reaches_outputs(model.train(mode), name, probe) for mode in (False, True)):
            return name
    return None


def _layer_inputs(model: nn.Module, probe: Tensor) -> dict[str, Tensor]:
    """Return the input of each layer, in the order of the layers' last calls."""
    found: dict[str, Tensor] = {}

    def keep(name: str, _layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        if inputs and isinstance(inputs[0], Tensor) and inputs[0].is_floating_point():
            found.pop(name, None)
            found[name] = inputs[0]

    with ExitStack() as hooks:
        for name, layer in _layers(model):
            hooks.enter_context(layer.register_forward_pre_hook(partial(keep, name)))
        call_without_checkpoints(model, probe)
    return found


def _layers(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the layers that have a matrix of weights. A layer with an adapter counts as one."""
    for name, part in model.named_children():
        if isinstance(part, torch.jit.ScriptModule):  # It takes no hooks.
            continue
        is_adapted = "base_layer" in dict(part.named_children())
        has_matrix = any(weight.ndim > 1 for weight in part.parameters(recurse=False))
        if is_adapted or has_matrix or isinstance(part, nn.Linear | nn.Conv2d):
            yield prefix + name, part
        if not is_adapted:
            yield from _layers(part, f"{prefix}{name}.")


@torch.no_grad()
def _reaches_outputs(model: nn.Module, name: str, probe: Tensor) -> bool:
    def spoil(_layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return inputs[0] + 1 + inputs[0].abs(), *inputs[1:]

    with seeded(0, probe.device):
        given = model(probe)
    with seeded(0, probe.device), model.get_submodule(name).register_forward_pre_hook(spoil):
        return not torch.allclose(model(probe), given, atol=1e-5)


_SUM_TOLERANCE = 1e-3  # Outputs whose sum is this near to 1 are taken for probabilities.
_DROPPED_BIAS = -1e4  # This bias switches a class off, and still fits in float16.
# A dropped class must trail the top logit by this much. The limit cannot be far higher, since the
# logarithm of a float32 probability ends at about −87.
_LEAST_GAP = 50


class Logits(nn.Module):
    """Turns a model's outputs into logits, and selects those in `kept` once that is set."""

    kept: Tensor | None

    def __init__(self, model: nn.Module, probe: Tensor, *, keeps_statistics: bool) -> None:
        """Wrap `model`. With `keeps_statistics`, its batch norm always stays in eval mode."""
        super().__init__()
        self.model, self.keeps_statistics = model, keeps_statistics
        self.register_buffer("kept", None, persistent=False)
        with torch.no_grad():
            in_training, in_eval = (self.train(mode)._outputs(probe) for mode in (True, False))
        if in_training.shape != in_eval.shape:
            raise ValueError(
                f"it has {in_eval.shape[1]} outputs in eval mode, and {in_training.shape[1]} in "
                "train mode"
            )
        # Some heads, such as Ultralytics', apply their softmax in eval mode alone.
        self._gives_probabilities = {
            True: _are_probabilities(in_training),
            False: _are_probabilities(in_eval),
        }

    @override
    def train(self, mode: bool = True) -> Self:
        self.training = mode
        set_mode(self.model, training=mode)
        for part in self.modules() if self.keeps_statistics else ():
            if getattr(part, "running_mean", None) is not None:
                part.eval()
        return self

    def forward(self, x: Tensor) -> Tensor:
        z = self._outputs(x)
        if self._gives_probabilities[self.training]:
            z = torch.cat([1 - z, z], dim=1) if z.shape[1] == 1 else z
            z = z.clamp_min(torch.finfo(z.dtype).tiny).log()
        elif z.shape[1] == 1:
            z = nn.functional.pad(z, (1, 0))  # Class 0 has a logit of zero.
        return z if self.kept is None else z.index_select(1, self.kept)

    def _outputs(self, x: Tensor) -> Tensor:
        # The images are copied, since a model may normalise in place.
        return logits_in(self.model(x.clone()), self.model).float().reshape(len(x), -1)


def _are_probabilities(z: Tensor) -> bool:
    sums_to_one = z.shape[1] == 1 or ((z.sum(dim=1) - 1).abs() < _SUM_TOLERANCE).all()
    return bool(((z >= 0) & (z <= 1)).all() and sums_to_one)


class DroppedClasses:
    """Switches classes off, with a bias so low that no image can raise their outputs to the top."""

    def __init__(
        self, model: Logits, weights: Mapping[str, Tensor], kept: list[int], probe: Tensor
    ) -> None:
        """Find the last bias by trying each one in `weights`, since their names do not tell."""
        given = _probed(model, probe)
        self._kept = torch.zeros(given.shape[1], dtype=torch.bool, device=given.device)
        self._kept[kept] = True
        for name, weight in weights.items():
            if "bias" in name.rpartition(".")[2] and weight.shape == self._kept.shape:
                self._bias = weight
                if self._switches_them(model, probe, given):
                    return
        raise ValueError(
            "its last layer has no bias that can be trained, with which the other classes could "
            "be switched off. Cut the layer down to your classes, or add images of the others"
        )

    def switch_off(self) -> None:
        self._fill(_DROPPED_BIAS)

    @torch.no_grad()
    def _fill(self, value: float) -> None:
        self._bias.masked_fill_(~self._kept, value)

    def _switches_them(self, model: Logits, probe: Tensor, given: Tensor) -> bool:
        before, kept = self._bias.detach().clone(), self._kept
        self._fill(-_DROPPED_BIAS)
        raised = _probed(model, probe)
        self.switch_off()
        lowered = _probed(model, probe)
        self._bias.detach().copy_(before)
        gap = lowered[:, kept].amax(dim=1) - lowered[:, ~kept].amax(dim=1)
        others, were = (z[:, kept].softmax(dim=1) for z in (lowered, given))
        return bool(
            not kept[raised.argmax(dim=1)].any()
            and (gap > _LEAST_GAP).all()
            and torch.allclose(others, were, atol=_SUM_TOLERANCE)
        )


@torch.no_grad()
def _probed(model: nn.Module, probe: Tensor) -> Tensor:
    with in_mode(model, training=False), seeded(0, probe.device):
        return model(probe)


_PROBES = 8  # Trial passes, such as the search for the last layer, use this many training images.


class TrainableCopy:
    """Holds a float32 copy of the user's model, prepared for training.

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
        # A probe in train mode moves batch norm's statistics. An adapter's export omits those.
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
        """Return a snapshot of the copy's weights and buffers, on the CPU."""
        layout = torch.contiguous_format
        return {
            name: value.to("cpu", copy=True, memory_format=layout)
            for name, value in self.model.state_dict().items()
            if isinstance(value, Tensor)
        }

    @torch.no_grad()
    def restore(self, weights: dict[str, Tensor]) -> None:
        """Load these weights into the copy, and leave it in eval mode."""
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
