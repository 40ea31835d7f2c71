"""Exporting the hardened model, and opening the exported files as their user would."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from gccs_adapters.guard import under_attack

from ..models import OpenedModel, write_hardened
from ..storage import Content
from ._given import FromFlags, FromMemory
from ._subject import TrainableCopy

_TOLERANCE = 0.02  # This share of the largest output allows for a file with 16-bit weights.


@dataclass(frozen=True)
class Export:
    """The files of a model by their names in the output folder, and the model opened from them."""

    files: dict[str, Content]
    opened: OpenedModel


@contextmanager
def exported(trainable: TrainableCopy, given: FromFlags | FromMemory) -> Iterator[Export]:
    """Write the copy's present weights to a temporary folder, which lasts for the block."""
    original = trainable.opened
    with TemporaryDirectory(prefix="gccs-export-") as name:
        folder = Path(name)
        trainable.publish()
        write_hardened(original, trainable.network, folder, *trainable.image_records)
        files: dict[str, Content] = {
            path.relative_to(folder).as_posix(): partial(shutil.copyfile, path)
            for path in sorted(folder.rglob("*"))
            if path.is_file()
        }
        opened = given.reopen(folder, original, trainable.device)
        source = replace(opened.source, name=f"{original.source.name}, hardened")
        yield Export(files, replace(opened, source=source, notes=original.notes))


def check_export(trainable: TrainableCopy, export: Export) -> None:
    """Check that the files hold all that training changed, and that they read images as before."""

    def outputs(model: nn.Module, x: Tensor) -> Tensor:
        with under_attack(model, seed=0) as guarded, torch.no_grad():
            return guarded(x.to(trainable.device)).cpu()[:, trainable.splits.kept]

    trainable.publish()  # Writing may have rounded the weights to the file's types.
    images = trainable.opened.data.train.sample(len(trainable.probe))
    x, y = trainable.opened.prepared(images).tensors()
    exported_x, exported_y = export.opened.prepared(images).tensors()
    expected, found = outputs(trainable.model.model, x), outputs(export.opened.model, exported_x)
    if (
        not y.equal(exported_y)
        or (expected - found).abs().max() > _TOLERANCE * expected.abs().max()
    ):
        raise ValueError("after a trial step, the written model has other outputs than it")
