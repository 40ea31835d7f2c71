"""Bringing a split's images to a device and through a model, without making the host wait."""

import multiprocessing
import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from gccs_adapters.memory import BatchSize, is_out_of_memory
from gccs_plugin._support.devices import call_exactly, rows_of, to_device
from gccs_plugin._support.networks import in_mode, placement

from ..rendering.progress import ticking, track
from .dataset import Images, Split, as_floats
from .functions import TorchImages
from .image_files import ImageFiles

MOST_RESIDENT_BYTES = 2 * 2**30  # Images up to this total stay on an accelerator.
_LEAST_FOR_DECODERS, _MOST_DECODERS = 1000, 8  # Fewer images do not repay starting a process.
_UPLOAD_BATCH, _EVALUATION_BATCH = 256, 250  # Larger batches are faster, and need more memory.


class _Batches(Dataset[Tensor]):
    def __init__(self, split: Split) -> None:
        self.split = split

    def __getitem__(self, batch: tuple[list[int], int]) -> Tensor:
        (rows, draw), images = batch, self.split.images
        if isinstance(images, TorchImages):
            return images.read(self.split.positions[rows], draw)
        return images.read(self.split.positions[rows])


class Feed:
    """Reads a split's batches. Use it in a `with` block, whose end frees all that it holds."""

    def __init__(self, split: Split, device: torch.device, decoders: int | None = None) -> None:
        """Set up a feed that reads images in `decoders` processes. With None, it chooses."""
        self.split, self.device, self.decoders = split, device, decoders
        self._resident: Tensor | None = None  # N×H×W×C, as channels-last training reads it.
        self._plan: list[tuple[list[int], int]] = []
        self._loader: DataLoader[Tensor] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A DataLoader has no public way to end its workers, and a traceback may keep it alive.
        if self._loader is not None and self._loader._iterator is not None:
            self._loader._iterator._shutdown_workers()  # type: ignore[attr-defined]
        self._resident = self._loader = None

    def keep_in_memory(self) -> None:
        """Keep the images on the device if they fit, or else keep decoded files on the host."""
        images = self.split.images
        if isinstance(images, TorchImages):  # Its transforms may be random.
            return
        if self.device.type != "cpu":
            self._resident = self._uploaded()
        if self._resident is None and isinstance(images, ImageFiles):
            images.cache(self.split.positions)

    def batches(self, plan: Sequence[Tensor], draw: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the images and labels of each tensor of rows. Images may be bytes: see `as_floats`.

        `draw` seeds a user's own random transforms.
        """
        for rows, pixels in zip(plan, self._pixels(plan, draw), strict=True):
            yield pixels, to_device(self.split.labels[rows], self.device)

    def _uploaded(self) -> Tensor | None:
        """Copy all the images to the device and return them, or None if they do not fit."""
        first = _Batches(self.split)[[0], 0].permute(0, 2, 3, 1)
        if len(self.split) * first.nbytes > MOST_RESIDENT_BYTES:
            return None
        try:
            kept = first.new_empty(len(self.split), *first.shape[1:], device=self.device)
            chunks = torch.arange(len(self.split)).split(_UPLOAD_BATCH)
            places = track(kept.split(_UPLOAD_BATCH), "Copying images to the device")
            for place, pixels in zip(places, self._pixels(chunks), strict=True):
                place.copy_(pixels.permute(0, 2, 3, 1))
        except RuntimeError as error:
            if is_out_of_memory(error):
                return None
            raise
        return kept

    def _pixels(self, plan: Sequence[Tensor], draw: int = 0) -> Iterator[Tensor]:
        if self._resident is not None:
            return (rows_of(self._resident, rows).permute(0, 3, 1, 2) for rows in plan)
        self._plan[:] = [(rows.tolist(), draw) for rows in plan]
        if self._loader is None:
            self._loader = self._new_loader(self._decoders_needed())
        return (to_device(pixels, self.device) for pixels in ticking(self._loader))

    def _decoders_needed(self) -> int:
        images = self.split.images
        if isinstance(images, TorchImages):
            return self.decoders or 0  # Only its user knows whether processes can share it.
        undecoded = images.uncached(self.split.positions) if isinstance(images, ImageFiles) else []
        if self.decoders is not None and undecoded:
            return self.decoders
        # Elsewhere threads decode, since a spawned process would run the user's script again.
        return _usual_decoders() if _forks() and len(undecoded) >= _LEAST_FOR_DECODERS else 0

    def _new_loader(self, decoders: int) -> DataLoader[Tensor]:
        if decoders and not _forks():
            _check_picklable(self.split.images)
        return DataLoader(
            _Batches(self.split),
            batch_size=None,
            sampler=self._plan,
            num_workers=decoders,
            persistent_workers=decoders > 0,
            multiprocessing_context="fork" if decoders and _forks() else None,
            worker_init_fn=_give_way if self.device.type == "cpu" else None,
            pin_memory=self.device.type in ("cuda", "xpu"),
            generator=torch.Generator(),  # Otherwise it would draw from training's generator.
        )


def _forks() -> bool:
    """Return whether decoders are forked. A spawned one takes seconds to import torch again."""
    return sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) != "spawn"


def _check_picklable(images: Images) -> None:
    try:
        pickle.dumps(images)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise ValueError(
            f"Processes are spawned here, so --workers needs a data set that can be pickled "
            f"({error}). Define its classes and transforms at the top of a module, or pass "
            "--workers 0."
        ) from error


def _give_way(_worker: int) -> None:
    """Lower a decoder's priority, since a training thread that loses its core stalls the rest."""
    if hasattr(os, "nice"):
        os.nice(15)


def _usual_decoders() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(_MOST_DECODERS, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@torch.no_grad()
def outputs(model: nn.Module, split: Split, decoders: int | None = 0) -> Tensor:
    """Return the model's outputs in eval mode, and in exact fp32, since they judge attacks too."""
    batch = BatchSize.for_images(split.shape, _EVALUATION_BATCH)
    plan = torch.arange(len(split)).split(batch.size)

    def scored(pixels: Tensor) -> Tensor:
        x = as_floats(pixels.to(memory_format=torch.contiguous_format))
        return torch.cat(batch.map(lambda rows: call_exactly(model, x[rows]).cpu(), len(x)))

    with Feed(split, placement(model)[0], decoders) as feed, in_mode(model, training=False):
        batches = zip(track(plan, "Scoring"), feed.batches(plan), strict=True)
        return torch.cat([scored(pixels) for _, (pixels, _) in batches])


def correct(model: nn.Module, split: Split, decoders: int | None = 0) -> Tensor:
    """Return whether the model classifies each image correctly."""
    return correct_outputs(outputs(model, split, decoders), split.labels)


def correct_outputs(z: Tensor, labels: Tensor) -> Tensor:
    """Return whether each row of outputs predicts its label. Non-finite outputs count as wrong."""
    return (z.argmax(dim=1) == labels) & z.isfinite().all(dim=1)
