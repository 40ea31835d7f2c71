"""A row that is a user's trained model, named with `--checkpoint`."""

from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from gccs_adapters.guard import Guarded, SelectedOutputs
from gccs_plugin.arguments.options import checked_options

from ..auditing import AuditedModel
from ..data import Split, changed_since, shared_images, unrecognisable
from ..experiment import Experiment
from ..models import ModelOptions, copied_checkpoint, open_model, plain_checkpoint
from ..rendering import note
from ..storage import digest
from ..training import Trainer
from ._probes import Prober
from ._records import Run, checkpoint_name

_ASSUMPTION = "The data has no test split, so the held-out fifth was taken as unseen by this model."


@dataclass(frozen=True)
class GivenRow:
    """A user's model as a row of the table.

    `model` gives the outputs for the table's classes first, in the table's order, and then any
    others.
    """

    name: str
    audited: AuditedModel
    model: nn.Module
    own_title: str | None = None
    fingerprint: str | None = None  # It has one if a user's code builds it.

    @classmethod
    def of(cls, target: str, options: ModelOptions, trainer: Trainer) -> "GivenRow":
        data = trainer.data
        opened = open_model(target, options, data, trainer.device, is_alone=False)
        origin, mapping, model = opened.source.origin, opened.mapping, opened.model
        # All rows share the test images, so none can be left out for this one.
        record = opened.source.trained_on
        if record and record.is_blind_to(data):
            raise ValueError(
                f"{unrecognisable(target, data)} Give the data a test split that it has not seen."
            )
        if record and (count := shared_images(record.has_seen(data.test, data))):
            raise ValueError(
                f"{target} was trained on {count:,} of the {len(data.test):,} test images in "
                f"{data.name}. Give the data a test split that it has not seen, or use gccs "
                "audit, which leaves those images out."
            )
        warnings = []
        if origin and origin.trained_on is None and origin.dataset == data.name:
            warnings = changed_since(Path(target).expanduser(), data)
        order = list(dict.fromkeys([*mapping.labels, *range(opened.outputs)]))
        if order != sorted(order):
            model = SelectedOutputs(model, order)
        elif origin is None:
            model = Guarded(model)
        notes = [_ASSUMPTION] if opened.assumption else []
        audited = AuditedModel.of(opened, data.test, notes, warnings).with_checked_input()
        return cls(row_name(target), audited, model)

    def identified(self, prober: Prober) -> "GivenRow":
        """Return the row with a fingerprint, if a user's code builds its model."""
        opened = self.audited.opened
        names = [opened.target, opened.options.network]
        if not (code := [name for name in prober.code.objects if name in names]):
            return self
        fingerprint = prober.model(code, lambda: opened.source.network, self.audited.images)
        return replace(self, fingerprint=fingerprint)

    @property
    def title(self) -> str:
        is_file = Path(self.audited.opened.target).expanduser().is_file()
        return self.own_title or (Path(self.name).stem if is_file else self.name)

    def prepared(self, images: Split) -> Split:
        return self.audited.opened.reading.of(images, self.audited.opened.data.name)

    def run(self, seed: int) -> Run:
        """Return the row's record as it is before any attack."""
        opened, caveats = self.audited.opened, list(map(str, self.audited.warnings))
        if (shape := self.audited.images.shape) != opened.data.shape:
            caveats.append(f"it takes images of {shape}, where the table's are {opened.data.shape}")
        return Run(
            self.name,
            seed,
            "+".join(filter(None, [digest(opened.identity), self.fingerprint])),
            self.title,
            checkpoint=self.checkpoint_name if self._can_be_saved else None,
            caveat=" ".join(caveats).rstrip(".") or None,
            given_input=self.audited.notes,
        )

    @property
    def checkpoint_name(self) -> str:
        return checkpoint_name(f"given-{self.name.removesuffix('.safetensors')}")

    def files(self) -> dict[str, bytes]:
        """Return its checkpoint, if a checkpoint can describe the whole model that was attacked."""
        opened = self.audited.opened
        if not self._can_be_saved:
            return {}
        if opened.source.built_as is None:
            return {self.checkpoint_name: copied_checkpoint(Path(opened.target).expanduser())}
        by_output = sorted(zip(opened.mapping.indices, opened.data.class_names, strict=True))
        content = plain_checkpoint(
            opened.source.network,
            opened.steps,
            opened.source.built_as[0],
            self.audited.images.shape,
            [name for _, name in by_output],
        )
        return {self.checkpoint_name: content}

    @property
    def _can_be_saved(self) -> bool:
        opened = self.audited.opened
        has_all_classes = opened.mapping.outputs == len(opened.data.class_names)
        if opened.source.origin:
            return has_all_classes and opened.options.classes is None
        is_plain = opened.source.built_as is not None and opened.reading.resizing.function is None
        return has_all_classes and is_plain


def row_name(target: str) -> str:
    return Path(target).name if Path(target).expanduser().exists() else target


def given_rows(experiment: Experiment, prober: Prober) -> list[GivenRow]:
    options = ModelOptions.of(experiment)
    rows = []
    for target in dict.fromkeys(experiment.checkpoint):
        own = experiment.options.get(target, experiment.options.get(row_name(target), {}))
        title = checked_options(target, own, {"title": str}).get("title")
        row = replace(GivenRow.of(target, options, prober.trainer), own_title=title)
        rows.append(row.identified(prober))
    names = [row.name for row in rows]
    for row in rows:
        if names.count(row.name) > 1:
            raise ValueError(f"Two files share the name {row.name}. Rename one.")
        for text in row.audited.notes:
            note(f"{row.name}: {text}")
    return rows
