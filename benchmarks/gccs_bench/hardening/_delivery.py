"""Writing the hardened model, and opening what was written as its user would."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor, nn

from gccs_adapters.guard import under_attack

from ..data import ImageRecord
from ..models import OpenedModel, write_hardened
from ..storage import Content
from ._given import FromFlags, FromMemory
from ._subject import PROBES, Subject

_TOLERANCE = 0.02  # Of the largest output. A file may round the weights to 16 bits.


@dataclass(frozen=True)
class Delivery:
    """`folder` holds the files until the result is whole."""

    subject: Subject
    given: FromFlags | FromMemory
    folder: Path

    def write(self) -> OpenedModel:
        """The subject's present weights. It returns what a fresh opening makes of the files."""
        subject = self.subject
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        subject.publish()
        write_hardened(subject.opened, subject.network, self.folder, *self._images)
        opened = self.given.reopen(self.folder, subject.opened, subject.device)
        source = replace(opened.source, name=f"{subject.opened.source.name}, hardened")
        return replace(opened, source=source, notes=subject.opened.notes)

    def files(self) -> dict[str, Content]:
        paths = (path for path in sorted(self.folder.rglob("*")) if path.is_file())
        return {
            path.relative_to(self.folder).as_posix(): partial(shutil.copyfile, path)
            for path in paths
        }

    def check(self) -> None:
        """That the files hold all which training has changed, and are read as the images were."""
        subject, written = self.subject, self.write()
        subject.publish()
        images = subject.opened.data.train.sample(PROBES)
        (x, y), (their_x, their_y) = (
            one.prepared(images).tensors() for one in (subject.opened, written)
        )
        ours, theirs = self._outputs(subject.model.model, x), self._outputs(written.model, their_x)
        if not y.equal(their_y) or (ours - theirs).abs().max() > _TOLERANCE * ours.abs().max():
            raise ValueError("after a trial step, the written model has other outputs than it")

    @cached_property
    def _images(self) -> tuple[ImageRecord, ImageRecord]:
        division = self.subject.division
        trained_on = ImageRecord.of(*filter(None, [division.data.train, division.stated]))
        return trained_on, ImageRecord.of(division.validation)

    def _outputs(self, model: nn.Module, x: Tensor) -> Tensor:
        with under_attack(model, seed=0) as guarded, torch.no_grad():
            return guarded(x.to(self.subject.device)).cpu()[:, self.subject.division.kept]


@contextmanager
def delivery_in(
    folder: Path, subject: Subject, given: FromFlags | FromMemory
) -> Iterator[Delivery]:
    delivery = Delivery(subject, given, folder / ".delivery")
    try:
        yield delivery
    finally:
        shutil.rmtree(delivery.folder, ignore_errors=True)
