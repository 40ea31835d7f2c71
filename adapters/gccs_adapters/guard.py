"""Wrappers and contexts that keep an attack from changing the caller's model or random state."""

import copy
import random
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import override

from gccs_plugin._support.checks import describe
from gccs_plugin._support.devices import (
    CPU,
    call_exactly,
    exact_fp32,
    is_recurrent,
    uncompiled,
    without_cudnn,
)
from gccs_plugin._support.gradients import call_without_checkpoints, has_inference_tensors
from gccs_plugin._support.networks import frozen, in_mode, logits_in, placement
from gccs_plugin._support.preprocessing import Normalize, Preprocessing

from .memory import is_out_of_memory
from .outputs import LabelOutput, Scale, binary_logits, scale_of

_BATCH_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_GRAPHS = (torch.jit.ScriptModule, torch.fx.GraphModule)


class Guarded(nn.Module):
    """Runs a model that it shares with the caller, and leaves no trace on it.

    A toolkit sets this module's mode, which never reaches the model. In eval mode, each call
    runs the model in eval mode, and an attack's backward pass gives only the images a gradient.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model = as_module(model)
        self.is_graph = any(isinstance(part, _GRAPHS) for part in model.modules())
        self.is_recurrent = is_recurrent(model)
        self.training = False
        # This is the model's input dtype while `kept_frozen` is active, and None otherwise.
        self.fixed_dtype: torch.dtype | None = None
        # These two are set by the first call that returns one number for each image.
        self._scale: Scale | None = None
        self.label_output: LabelOutput | None = None
        self._masks_classes = False
        # torchattacks looks for the device among the parameters.
        if next(model.parameters(), None) is None:
            self.anchor = nn.Parameter(
                torch.empty(0, device=placement(model)[0]), requires_grad=False
            )

    @override
    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    @override
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Do nothing. Attacks call this, but any gradients on the weights are the caller's."""

    def forward(self, x: Tensor) -> Tensor:
        z = self._outputs(x, training=self.training)
        if len(x) == 1 and z.ndim == 1:  # The model ends in squeeze().
            z = z[None]
        if z.shape in ((len(x),), (len(x), 1)) or (len(x), z.ndim) == (1, 0):
            z = self._for_each_class(z.reshape(-1), x)
        if z.ndim != 2 or len(z) != len(x) or not z.is_floating_point():
            raise ValueError(
                f"For {len(x)} images the model must return one ({len(x)}, classes) tensor of "
                f"logits; got {describe(z)} and type {z.dtype}."
            )
        z = z.float()
        # Looking at the outputs would make a gradient step wait for the accelerator.
        if not self.training and (z.is_cpu or not z.requires_grad):
            self._masks_classes |= bool(_is_masked(z).any())
        return _with_finite_masks(z) if self._masks_classes and not self.training else z

    def _for_each_class(self, values: Tensor, x: Tensor) -> Tensor:
        """Turn labels, or a binary classifier's scores for class 1, into a score for each class."""
        run = partial(self._outputs, training=False)
        # The audit's gradient bypass may turn known labels into floats.
        if values.is_floating_point() and self.label_output is None:
            self._scale = self._scale or scale_of(run, x, values)
            return binary_logits(values, self._scale)
        self.label_output = self.label_output or LabelOutput.of(run, x)
        return self.label_output.scores(values) if self.label_output else values

    def _outputs(self, x: Tensor, *, training: bool) -> Tensor:
        dtype = self.fixed_dtype or placement(self.model)[1]
        # The images are copied, since a model may normalise in place.
        if self.fixed_dtype and x.ndim == 4 and x.stride(1) == 1:  # Keep a channels-last layout.
            x = x.to(dtype, copy=True)
        else:  # Flattening makes the gradient contiguous, which toolkits need for .view.
            x = x.reshape(-1).to(dtype, copy=True).view(x.shape)
        if training and self.model.training:
            # It stays as the caller set it up, frozen batch norm included.
            return logits_in(self.model(x), self.model)
        switched = partial(self._switched, training=training, is_attacked=x.requires_grad)
        with switched():
            if training:
                output = self.model(x)
            else:
                through = self._through_graph if self.is_graph else self._through_layers
                # Under `kept_frozen`, autocast is on only where the audit has turned it on.
                precision = nullcontext() if self.fixed_dtype else _without_autocast(x.device)
                with precision, without_cudnn(wanted=self.is_recurrent):
                    output = call_exactly(through, x)
        z = logits_in(output, self.model)
        if z.requires_grad and self.fixed_dtype is None:
            # Activation checkpoints run the model again in the backward pass, and need it the same.
            z.register_hook(lambda _: _until_backward_ends(switched()))
        return z

    def _switched(self, *, training: bool, is_attacked: bool) -> ExitStack:
        """Put the model in this mode until the returned stack is closed."""
        stack = ExitStack()
        if self.fixed_dtype is None or training:  # Otherwise `kept_frozen` has done all this.
            stack.enter_context(in_mode(self.model, training=training))
            if is_attacked and not training:  # A trainer may train its weights in eval mode.
                stack.enter_context(frozen(self.model))
        return stack

    @contextmanager
    def kept_frozen(self) -> Iterator[None]:
        """Keep the model frozen and in eval mode throughout, which spares each call the switch."""
        guards = {part: part.fixed_dtype for part in self.modules() if isinstance(part, Guarded)}
        device = placement(self.model)[0]
        with in_mode(self.model, training=False), frozen(self.model), _without_autocast(device):
            try:
                for guard in guards:
                    guard.fixed_dtype = placement(guard.model)[1]
                yield
            finally:
                for guard, before in guards.items():
                    guard.fixed_dtype = before

    def _through_layers(self, x: Tensor) -> object:
        try:
            return call_without_checkpoints(self.model, x)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise ValueError(
                "The model's batch norm uses each batch's own statistics, even in eval mode, so it "
                "has no prediction for a single image. Train it with track_running_stats=True."
            ) from error

    def _through_graph(self, x: Tensor) -> object:
        """Call a traced or exported model, and explain a batch size or mode that is baked in."""
        named = self.model.named_buffers()
        buffers = [buffer for name, buffer in named if name.endswith(_BATCH_STATISTICS)]
        before = [buffer.clone() for buffer in buffers]
        try:
            z = call_without_checkpoints(self.model, x)
        except (RuntimeError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            raise ValueError(
                f"The exported or traced model fails on images of shape {tuple(x.shape)} "
                f"({str(error).strip().splitlines()[-1]}). Attacks change the batch size, so "
                "export it with dynamic_shapes=({0: torch.export.Dim.AUTO},)."
            ) from error
        if not all(map(torch.equal, buffers, before)):
            for buffer, old in zip(buffers, before, strict=True):
                buffer.detach().copy_(old)
            raise ValueError(
                "The model was exported or traced in train mode, so its batch norm still uses "
                "each batch's statistics. Call .eval() before you export or trace it."
            )
        return z


def label_outputs(model: nn.Module) -> list[LabelOutput]:
    """Describe each guarded part that returns labels. This is known only after a first call."""
    guards = (part for part in model.modules() if isinstance(part, Guarded))
    return [guard.label_output for guard in guards if guard.label_output]


def abstains(model: nn.Module) -> bool:
    """Return whether a guarded model's last output column stands for abstention."""
    return any(output.abstains for output in label_outputs(model))


def _is_masked(z: Tensor) -> Tensor:
    """Mark the masked logits: -inf, and values such as -1e9 that overflow when scaled here."""
    # A comparison would look to the audit like a threshold in the model.
    return (z * 1e30).isneginf()


def _with_finite_masks(z: Tensor) -> Tensor:
    """Put each masked logit well below the others, so that it never wins and margins are finite."""
    is_masked = _is_masked(z)
    lowest = z.masked_fill(is_masked, torch.inf).amin(dim=1, keepdim=True)
    spread = z.amax(dim=1, keepdim=True) - lowest
    return torch.where(is_masked, lowest - spread - 1, z)


def _until_backward_ends(stack: ExitStack) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(stack.close)


def _without_autocast(device: torch.device) -> AbstractContextManager[object]:
    is_on = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


class SelectedOutputs(nn.Module):
    """Returns only the listed outputs of a model, in the listed order."""

    indices: Tensor

    def __init__(self, model: nn.Module, indices: Sequence[int]) -> None:
        super().__init__()
        self.model, self.largest = Guarded(model), max(indices)
        with torch.inference_mode(mode=False):
            on_device = torch.tensor(indices, device=placement(self.model)[0])
        self.register_buffer("indices", on_device, persistent=False)
        self.training = False

    def forward(self, x: Tensor) -> Tensor:
        z = self.model(x)
        if self.largest >= z.shape[1]:
            raise ValueError(f"classes names output {self.largest}; the model has {z.shape[1]}.")
        selected = z.index_select(1, self.indices)
        labels = self.model.label_output
        return torch.cat([selected, z[:, -1:]], dim=1) if labels and labels.abstains else selected


def as_module(model: object) -> nn.Module:
    """Return the model as a module that autograd can use, which is a copy only if it must be."""
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if not isinstance(model, nn.Module):
        raise TypeError(f"The model must be a torch.nn.Module; got {describe(model)}.")
    if not has_inference_tensors(model):
        return model
    with torch.inference_mode(mode=False):  # Autograd cannot use such weights, but can a copy.
        return copy.deepcopy(model)


def preprocessed(model: nn.Module, steps: Preprocessing) -> nn.Module:
    """Return a model for images in [0, 1], from one that expects `steps` to have been applied."""
    if not steps.changes_pixels:
        return model
    model = as_module(model)
    if steps.statistics is not None and normalises_itself(model):
        raise ValueError(
            "The model normalises its own input, so a mean and std would be applied twice."
        )
    with torch.inference_mode(mode=False):
        joined = nn.Sequential(steps.layer().to(placement(model)[0]), model)
    joined.training = getattr(model, "training", False)
    return joined


@contextmanager
def under_attack(model: nn.Module, seed: int) -> Iterator[Guarded]:
    """Yield the guarded model in fp32 at least, with gradients on and the generators seeded."""
    # Attacks keep changing the batch size, and each change would compile the model again.
    with torch.inference_mode(mode=False), torch.enable_grad(), uncompiled(), exact_fp32():
        guarded = Guarded(model)
        if placement(guarded.model)[1] in (torch.float16, torch.bfloat16):
            guarded = Guarded(copy.deepcopy(guarded.model).float())
        with seeded(seed, placement(guarded)[0]), guarded.kept_frozen():
            yield guarded


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the generators of the host and of this device alone, and restore them afterwards."""
    with ExitStack() as stack:
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if device.type != "cpu":
            backend = torch.get_device_module(device)
            stack.callback(backend.set_rng_state, backend.get_rng_state(device), device)
            if hasattr(backend, "manual_seed"):
                with torch.accelerator.device_index(device.index):
                    backend.manual_seed(seed)
            else:
                backend.manual_seed_all(seed)  # All that torch requires of a backend.
        torch.default_generator.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        yield


def normalises_itself(model: nn.Module) -> bool:
    """Return whether the model holds our normalising layer, or torchvision's."""
    return any(
        isinstance(part, Normalize)
        or (
            type(part).__name__ == "Normalize"
            and type(part).__module__.startswith("torchvision.transforms")
        )
        for part in model.modules()
    )
