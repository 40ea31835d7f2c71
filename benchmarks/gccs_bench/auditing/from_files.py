"""Auditing models that a command has opened, and transferring examples between them."""

import shlex
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial

import torch
from torch import Tensor

from gccs_adapters.guard import under_attack
from gccs_plugin._support.preprocessing import Preprocessing, Resizing, numbers_text
from gccs_plugin.adversarial.norms import NORMS, Ball

from ..data.dataset import ResizedArrays, Split, attacked_sample, narrow_range, sample_warnings
from ..data.image_files import ImageFiles, resizing_note
from ..data.loading import load_dataset, sources_of, without_trained_on
from ..measures import WarningRecord, first_of_each_kind
from ..models.files import ModelFiles, ModelOptions
from ..models.inputs import ClassMapping, other_resizings
from ..models.opening import OpenedModel, open_model, refuse_unused_flags
from ..options.commands import AuditCommand
from .attacks.gradient import own_source
from .attacks.model import ModelUnderAttack
from .attacks.schedule import DEFAULT_EFFORT, EFFORTS, StepSchedule
from .audit import Audit
from .images import Chunks
from .input_check import (
    CHANNEL_ORDER,
    CLASS_ORDER,
    EVERYTHING,
    MOST_CHECKED,
    NORMALISATION,
    RESIZING,
    SIZE,
    Alternative,
    InputCheck,
)
from .reports import AuditReport, Provenance, preprocessing_record
from .saving import Findings

_MOST_NAMED = 100  # With more outputs than this, the advice for --classes asks for a file.
_LEAST_CHECKED = 120  # A wrong input hardly shows on the few images of a quick audit.


@dataclass(frozen=True)
class AuditedModel:
    """Holds a model and the test images on which it is audited.

    `checked` has the images for the check of the input, as the data stores them. `images` has the
    audited ones, as the model takes them.
    """

    opened: OpenedModel
    checked: Split
    images: Split
    sources: list[str] | list[int]
    notes: list[str]
    warnings: list[WarningRecord]

    @classmethod
    def of(
        cls,
        opened: OpenedModel,
        sample: Split,
        notes: Sequence[str] = (),
        warnings: Sequence[WarningRecord] = (),
        unseen: Split | None = None,
    ) -> "AuditedModel":
        """Prepare `sample` for the model. `unseen` has all the images that it was drawn from."""
        is_small = len(sample) < _LEAST_CHECKED
        checked = unseen.sample(_LEAST_CHECKED) if unseen and is_small else sample
        data, resizing, images = opened.data, opened.reading.resizing, opened.prepared(sample)
        is_resizable = isinstance(images.images, ImageFiles | ResizedArrays)
        how = f", {resizing_note(resizing, images.sizes())}" if is_resizable else ""
        shape = "×".join(map(str, images.shape))
        count = f"{len(images):,}"
        if len(images) < len(data.test):
            count += f" of the {len(data.test):,}"
        notes = [f"{data.name}: {count} test images at {shape}{how}.", *data.notes, *notes]
        if isinstance(files := images.images, ImageFiles):
            notes += files.notes(images.positions)
        flaws = [*data.warnings, *narrow_range(sample, "test")] if not sample.is_built_in else []
        notes = list(dict.fromkeys([*notes, *opened.notes]))
        return cls(opened, checked, images, sources_of(sample, data), notes, [*warnings, *flaws])

    def with_checked_input(self, batch_size: int | None = None) -> "AuditedModel":
        """Check the model's preprocessing, and return a copy that has any warning about it.

        Raise a `ValueError` if the model is more accurate with other preprocessing, unless the user
        has stated the present one.
        """
        opened, sample = self.opened, self.checked.sample(MOST_CHECKED)
        source, now = opened.source, replace(opened.steps, resizing=opened.reading.resizing)

        def reread(resizing: Resizing, rows: Tensor) -> Tensor:
            reading = replace(opened.reading, resizing=resizing)
            return reading.of(sample[rows], opened.data.name).tensors()[0]

        check = InputCheck(
            now,
            partial(_flags_for, opened.mapping),
            _stated(opened),
            _recorded(opened),
            opened.normalises_itself,
            likely=[source.own] if source.own else [],
            orders=opened.mapping.other_orders(),
            may_use_other_outputs=not opened.mapping.is_by_name,
            resizings=other_resizings(
                source, opened.reading.resizing, opened.options.image_size, sample
            ),
            reread=reread,
        )
        x, y = opened.prepared(sample).tensors()
        try:
            with under_attack(opened.model, seed=0) as guarded:
                found = check.run(ModelUnderAttack(guarded, x, y, batch_size))
        except ValueError as error:
            raise ValueError(f"{source.name}: {error}") from error
        return replace(self, warnings=[*self.warnings, *found])

    def findings(self, plan: Audit) -> Findings:
        """Run the audit, and add the class names, the provenance and the data's warnings."""
        chunks = Chunks(self.images.batches(plan.batch_size), None, count=len(self.images))
        names, provenance, reports = self.opened.class_names, self._provenance(plan), []
        for report in plan.run(self.opened.model, chunks).every_report:
            # What the data set says of a fault is more exact than what the audit saw of it.
            warnings = first_of_each_kind(reversed([*report.warnings, *self.warnings]))[::-1]
            reports.append(
                replace(report, class_names=names, provenance=provenance, warnings=warnings)
            )
        return Findings(reports)

    def label_of(self, name: str) -> int:
        """Return the label of the class with this name, or raise and suggest the nearest name."""
        labels = {known: index for index, known in self.opened.class_names.items()}
        if name not in labels:
            (nearest,) = get_close_matches(name, labels, n=1, cutoff=0)
            raise ValueError(
                f"{self.opened.data.name} has no class {name!r}. Did you mean {nearest!r}?"
            )
        return labels[name]

    def _provenance(self, plan: Audit) -> Provenance:
        opened, source = self.opened, self.opened.source
        return Provenance(
            source.name,
            source.weights_sha256,
            preprocessing_record(source.network, opened.steps, self.images.shape)
            | opened.reading.choices.model_dump(exclude={"label_column"})
            | {"resize": opened.reading.resizing.mode},
            plan.effort,
            plan.seed,
            network=source.built_as[0] if source.built_as else None,
            dataset=opened.data.name,
            outputs=opened.mapping.indices if opened.mapping.is_masked else None,
            notes=self.notes,
            sources=self.sources,
            assumption=opened.assumption,
        )


def audited_models(options: AuditCommand, device: torch.device) -> list[AuditedModel]:
    """Open the command's models, each with the test images that none is known to have seen."""
    stated, models = ModelOptions.of(options), []
    for target in options.target:
        files = ModelFiles.read(target)
        choices, classes = stated.file_format_for(files), stated.class_names_for(files)
        data = load_dataset(
            options.dataset, options.data_dir, choices=choices, purpose="audit", classes=classes
        )
        data = without_trained_on(data, options.trained_on, options.data_dir)
        models.append(open_model(files, stated, data, device, is_alone=len(options.target) == 1))
    refuse_unused_flags(models, has_surrogate=options.surrogate is not None)
    unseen = [model.unseen() for model in models]
    shared = unseen[0][0].positions
    for images, *_ in unseen[1:]:
        shared = shared[torch.isin(shared, images.positions)]
    if not len(shared):
        raise ValueError("Every image was used to train one of the models. Give them unseen ones.")
    audited = []
    for model, (images, notes, warnings) in zip(models, unseen, strict=True):
        if others := len(images) - len(shared):
            notes.append(f"Left out {others:,} images that another model was trained on.")
        images = images[torch.isin(images.positions, shared)]
        warnings += sample_warnings(images, options.attack_images, options.sample)
        sample = images
        if len(images) > options.attack_images:
            sample = attacked_sample(images, options.attack_images, options.sample)
        audited.append(AuditedModel.of(model, sample, notes, warnings, images))
    return audited


def _stated(opened: OpenedModel) -> frozenset[str]:
    """Return the properties of the input that the user has stated."""
    options = opened.options
    mode, resizing = options.file_format.resize, opened.reading.resizing
    is_stated = {
        SIZE: options.image_size or mode == "none" or (mode and resizing.function),
        RESIZING: mode,
        NORMALISATION: options.statistics or opened.source.has_stated_normalisation,
        CHANNEL_ORDER: options.channel_order,
        CLASS_ORDER: options.classes,
    }
    if not opened.takes_flags:  # No flag could answer an error.
        return EVERYTHING
    return frozenset(name for name in is_stated if is_stated[name])


def _recorded(opened: OpenedModel) -> frozenset[str]:
    """Return the properties of the input that the model's own files give.

    A published pipeline does not say whether these images have already been through it.
    """
    source, resizing = opened.source, opened.reading.resizing
    if source.origin and source.origin.shape:
        return EVERYTHING if source.origin.file_format.resize else EVERYTHING - {RESIZING}
    has_colours = source.is_published or source.stored or opened.normalises_itself
    found = {NORMALISATION, CHANNEL_ORDER} if has_colours else set()
    if source.is_published and resizing.function and resizing.size not in opened.data.test.sizes():
        found |= {SIZE, RESIZING}
    return frozenset(found)


def _flags_for(mapping: ClassMapping, chosen: Alternative, changes: Collection[str]) -> str:
    """Return the flags that state these properties of the chosen input."""
    steps, flags = chosen.preprocessing, []
    if SIZE in changes or RESIZING in changes:
        flags.append(_resizing_flags(steps))
    if NORMALISATION in changes:
        mean, std = map(numbers_text, steps.statistics or ((0,), (1,)))
        flags.append(f"--mean {mean} --std {std}")
    if CHANNEL_ORDER in changes:
        flags.append(f"--channel-order {'bgr' if steps.bgr else 'rgb'}")
    if CLASS_ORDER in changes:
        order = chosen.order
        flags.append(_classes_flag(mapping if order is None else mapping.reordered(order)))
    return " ".join(flags)


def _resizing_flags(steps: Preprocessing) -> str:
    """Return the flags for this resizing. Without a size, they select the model's own pipeline."""
    assert steps.resizing
    (height, width), flags = steps.resizing.size, f"--resize {steps.resizing.mode}"
    size = height if height == width else f"{height}x{width}"
    return flags if steps.resizing.function else f"--image-size {size} {flags}"


def _classes_flag(mapping: ClassMapping) -> str:
    names = dict(zip(mapping.indices, mapping.classes, strict=True))
    if mapping.outputs > _MOST_NAMED or any("," in name for name in mapping.classes):
        return f"--classes FILE, with a line for each output ({mapping.pairs()})"
    listed = (names.get(output, f"unused-{output}") for output in range(mapping.outputs))
    return f"--classes {shlex.quote(','.join(listed))}"


# The audit's examples stop just across the decision boundary, where they hardly transfer. So this
# run pushes them further, with momentum, which also helps transfer (Dong et al. 2018).
_PUSH = StepSchedule(20, first_step=0.5, momentum=0.8)


def transfer_matrix(
    models: Sequence[AuditedModel], reports: Sequence[AuditReport], options: AuditCommand
) -> list[list[float | None]]:
    """Return each column's accuracy on the adversarial examples made for each row's model.

    The diagonal has the robust accuracies. An entry is None where two models take different pixels.
    """
    norm, eps, count = NORMS[options.norm](), reports[0].eps, len(models)
    correct, start = torch.zeros(count, count, dtype=torch.float64), 0
    batches = [model.images.batches(options.batch_size) for model in models]
    with ExitStack() as stack:
        guards = (under_attack(model.opened.model, options.seed) for model in models)
        networks = [stack.enter_context(guard) for guard in guards]
        for batch in zip(*batches, strict=True):
            rows, audited = torch.arange(len(batch[0][1])), []
            for network, (x, y), report in zip(networks, batch, reports, strict=True):
                model = ModelUnderAttack(network, x, y, len(x), EFFORTS[DEFAULT_EFFORT].draws)
                targets = report.targets
                audited.append(model if targets is None else model.aimed_at(targets[start + rows]))
            for row, (source, report) in enumerate(zip(audited, reports, strict=True)):
                points = report.adversarial[start + rows].to(source.device)
                if eps and not source.gradient_failure:
                    ball = Ball(source.images(rows), eps, norm)
                    points = own_source(source).climb(ball, points, source.aim, _PUSH)
                for column, other in enumerate(audited):
                    is_comparable = row != column and torch.equal(source.x, other.x)
                    correct[row, column] += (
                        _count_robust(other, points) if is_comparable else torch.nan
                    )
            start += len(rows)
    matrix = [[None if total.isnan() else float(total) / start for total in row] for row in correct]
    for index, report in enumerate(reports):
        matrix[index][index] = report.robust
    return matrix


def _count_robust(model: ModelUnderAttack, points: Tensor) -> int:
    fooled = model.aim.is_met(model.scores(points, draws=1).argmax(dim=1))
    return int(((model.is_open & ~fooled) | model.is_exempt).sum())
