"""Bringing a split's images to a device and through a model, without making the host wait."""

import os
import sys
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from gccs_plugin.torch_guards.devices import is_out_of_memory, rows_of, sent
from gccs_plugin.torch_guards.kernels import call_exactly
from gccs_plugin.torch_guards.memory import BatchSize
from gccs_plugin.torch_guards.modules import in_mode, placement

from ..rendering import ticking
from ._dataset import Split, as_floats
from ._images import ImageFiles
from ._torch_sets import TorchImages

MOST_RESIDENT_BYTES, MOST_DECODED_BYTES = 2 * 2**30, 2**29  # On an accelerator, and on the host.
_LEAST_FOR_DECODERS, _MOST_DECODERS = 1000, 8  # Fewer images do not repay starting a process.
_UPLOAD_BATCH, _EVALUATION_BATCH = 256, 250


class _Batches(Dataset[Tensor]):
    def __init__(self, split: Split) -> None:
        self.split = split

    def __getitem__(self, batch: tuple[list[int], int]) -> Tensor:
        (rows, draw), images = batch, self.split.images
        if isinstance(images, TorchImages):
            return images.read(self.split.positions[rows], draw)
        return images.read(self.split.positions[rows])


class Feed:
    def __init__(self, split: Split, device: torch.device, decoders: int | None = None) -> None:
        """`decoders` is the number of processes that read image files; None chooses."""
        self.split, self.device = split, device
        self._resident: Tensor | None = None  # N×H×W×C, as channels-last training reads it.
        self._plan: list[tuple[list[int], int]] = []
        if not isinstance(split.images, ImageFiles | TorchImages):
            decoders = 0
        elif isinstance(split.images, TorchImages) and decoders is None:
            decoders = 0  # Only its user knows whether it can be shared between processes.
        elif decoders is None:
            decoders = _usual_decoders() if len(split) >= _LEAST_FOR_DECODERS else 0
        self._loader = DataLoader(
            _Batches(split),
            batch_size=None,
            sampler=self._plan,
            num_workers=decoders,
            persistent_workers=decoders > 0,
            # Any other start imports torch again in each worker, which takes seconds.
            multiprocessing_context="fork" if decoders and sys.platform == "linux" else None,
            worker_init_fn=_give_way if device.type == "cpu" else None,
            pin_memory=device.type in ("cuda", "xpu"),
            generator=torch.Generator(),  # Or it would draw from the one that training uses.
        )

    def keep_on_device(self) -> None:
        """If they fit. Files are then decoded only once."""
        if isinstance(self.split.images, TorchImages):  # Its transforms may be random.
            return
        first = _Batches(self.split)[[0], 0]
        most = MOST_RESIDENT_BYTES
        if self.device.type == "cpu":
            most = MOST_DECODED_BYTES if isinstance(self.split.images, ImageFiles) else 0
        if len(self.split) * first.nbytes > most:
            return
        try:
            kept = first.new_empty(
                len(self.split), *first.shape[2:], first.shape[1], device=self.device
            )
        except RuntimeError as error:
            if is_out_of_memory(error):
                return
            raise
        chunks = torch.arange(len(self.split)).split(_UPLOAD_BATCH)
        for place, pixels in zip(kept.split(_UPLOAD_BATCH), self._pixels(chunks), strict=True):
            place.copy_(pixels.permute(0, 2, 3, 1))
        self._resident = kept

    def batches(self, plan: Sequence[Tensor], draw: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
        """Images in [0, 1] and their labels, for each tensor of rows.

        `draw` seeds a user's own random transforms.
        """
        for rows, pixels in zip(plan, self._pixels(plan, draw), strict=True):
            yield as_floats(pixels), sent(self.split.labels[rows], self.device)

    def _pixels(self, plan: Sequence[Tensor], draw: int = 0) -> Iterator[Tensor]:
        if self._resident is not None:
            return (rows_of(self._resident, rows).permute(0, 3, 1, 2) for rows in plan)
        self._plan[:] = [(rows.tolist(), draw) for rows in plan]
        return (sent(pixels, self.device) for pixels in ticking(self._loader))


def _give_way(_worker: int) -> None:
    """A training thread that loses its core to a decoder stalls all the others."""
    if hasattr(os, "nice"):
        os.nice(15)


def _usual_decoders() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(_MOST_DECODERS, (cores or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@torch.no_grad()
def outputs(model: nn.Module, split: Split, decoders: int | None = 0) -> Tensor:
    """In exact fp32, since these judge adversarial examples too."""
    batch = BatchSize.for_images(split.shape, _EVALUATION_BATCH)
    feed = Feed(split, placement(model)[0], decoders)

    def scored(x: Tensor) -> Tensor:
        x = x.to(memory_format=torch.contiguous_format)
        return torch.cat(batch.map(lambda rows: call_exactly(model, x[rows]).cpu(), len(x)))

    with in_mode(model, training=False):
        plan = torch.arange(len(split)).split(batch.size)
        return torch.cat([scored(x) for x, _ in feed.batches(plan)])


def correct(model: nn.Module, split: Split, decoders: int | None = 0) -> Tensor:
    z = outputs(model, split, decoders)
    return (z.argmax(dim=1) == split.labels) & z.isfinite().all(dim=1)
