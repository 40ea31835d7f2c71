"""An audit's examples, gathered chunk by chunk."""

import tempfile
from typing import IO

import numpy as np
import torch
from torch import Tensor


class Spool:
    """Several chunks wait in a temporary file, so that memory does not grow with the images."""

    def __init__(self) -> None:
        self.first: Tensor | None = None
        self.file: IO[bytes] | None = None

    def add(self, images: Tensor) -> None:
        if self.first is None:
            self.first = images
            return
        if self.file is None:
            self.file = tempfile.TemporaryFile()  # noqa: SIM115
            self.file.write(self.first.cpu().numpy().data)
            self.first = self.first[:0].clone()
        self.file.write(images.cpu().numpy().data)

    def joined(self) -> Tensor:
        assert self.first is not None
        if self.file is None:
            return self.first
        with self.file as file:  # The mapping outlives it.
            file.flush()
            mapped = np.memmap(file, np.float32, "r+")
        return torch.from_numpy(mapped).view(-1, *self.first.shape[1:])
