"""Hardening from start to end: audit, train, choose an interpolation, export and audit again."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import data as torch_data

from gccs_adapters.guard import as_module, seeded, under_attack
from gccs_adapters.memory import batch_limit
from gccs_plugin._support.devices import uncompiled
from gccs_plugin._support.networks import placement, set_mode
from gccs_plugin.adversarial.norms import NORMS

from ..auditing.audit import Audit
from ..auditing.from_files import AuditedModel
from ..auditing.images import Chunks
from ..auditing.reports import AUDIT_RECORD, AuditReport
from ..auditing.saving import Findings, audit_names
from ..data.feed import correct
from ..defenses.unused_options import Need, refuse_unmet_needs
from ..devices import chosen_device, chosen_kernels
from ..measures import check_budgets
from ..models.checkpoints import CHECKPOINT, MODEL_FOLDER, WEIGHTS
from ..models.opening import OpenedModel
from ..models.writing import write_hardened
from ..options.commands import HardenCommand, HardenOptions
from ..options.parsing import check_own_options, read_options, show_options
from ..options.sections import FileFormat
from ..options.user_code import reload_edited_modules
from ..rendering.progress import note
from ..storage.output import Content, OutputFolder, output_folder
from ..storage.work import Work
from ..training.history import history_figure, history_table
from ..workers import Workers
from .model import TrainableCopy
from .recipe import Ingredients, Recipe
from .report import HARDENING_RECORD, HardeningReport, hardening_page
from .search import FineTuning, InterpolationSearch
from .sources import FromFlags, FromMemory, split_images

# An export's outputs may differ by this share of the largest. Less would refuse 16-bit weights.
_TOLERANCE = 0.02


@dataclass(frozen=True)
class Export:
    """Holds a model's files by their names in the output folder, and the model opened from them."""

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
        raise ValueError("after a trial step, its outputs differ from those of the written model")


PAGE, _HISTORY_TABLE, _HISTORY_FIGURE = "report.html", "history.csv", "history.png"
_BEFORE, _AFTER = "before", "after"
_RECORDS = HARDENING_RECORD, AUDIT_RECORD
_FILES = [
    *(WEIGHTS, PAGE, CHECKPOINT, _HISTORY_TABLE, _HISTORY_FIGURE, HARDENING_RECORD.file),
    *audit_names(_BEFORE),
    *audit_names(_AFTER),
]


def run_hardening(
    given: FromFlags | FromMemory,
    out: Path,
    workers: Workers,
    ingredients: Ingredients | None = None,
) -> HardeningReport | None:
    """Harden the given model, and write the result to the folder `out`.

    Under torchrun, the other processes only help to train, and return None.
    """
    options = given.options
    _check_options(options)
    with (
        chosen_kernels(repeat_exactly=options.deterministic),
        batch_limit(options.batch_limit),
        # Attacks keep changing the batch size and the mode, and each change would compile again.
        nullcontext() if options.compile else uncompiled(),
        output_folder(
            out,
            "hardening",
            _RECORDS,
            overwrite=options.overwrite,
            workers=workers,
            command=options,
        ) as output,
    ):
        if workers.is_main:
            _claim(output, options)
        device = chosen_device(options.device)
        opened = given.open(device)
        trainable = TrainableCopy(opened, split_images(opened, options), device)
        recipe = Recipe(trainable, options, ingredients or Ingredients())
        fine_tuning = FineTuning(recipe, options, output.work)
        if not workers.is_main:
            fine_tuning.run()
            return None

        original = _with_checked_input(trainable, options)
        _rehearse(fine_tuning, given, output)
        work = output.work.under("audit", trainable.opened.identity, trainable.splits.kept)
        before = _audit(original, options, recipe.eps, work)
        was_right = _right_on_test_images(trainable.opened)

        search = InterpolationSearch(fine_tuning, options.max_clean_drop)
        outcome = fine_tuning.run()
        report = HardeningReport(
            name=trainable.opened.source.name,
            max_clean_drop=options.max_clean_drop,
            selection=search.selection if outcome.diverged else search.run(),
            settings=fine_tuning.settings,
            history=outcome.history,
            notes=original.notes,
            division=trainable.splits.description,
            dropped=trainable.dropped_names,
            before=before,
        )
        if (chosen := report.selection.chosen) is None:
            _write(report, {}, output)
            return report

        fine_tuning.load(chosen.share)
        with exported(trainable, given) as export:
            hardened, work = export.opened, fine_tuning.work.under("audit", chosen)
            after = _audit(_with_test_images(hardened, options), options, recipe.eps, work)
            labels = hardened.prepared(hardened.data.test).labels
            report = report._with_result(after, was_right, _right_on_test_images(hardened), labels)
            report = replace(report, model=hardened.source.network, files=list(export.files))
            _write(report, export.files, output)
        if options.out:  # A Python call without `out` leaves no file behind.
            trainable.write_sketches_beside(out)
        return report


def _check_options(options: HardenOptions) -> None:
    check_own_options(options, [options.defense] if options.defense else [])
    check_budgets(None if options.eps is None else [options.eps], NORMS[options.norm]())
    if options.eps == 0:
        raise ValueError("--eps must be above zero.")
    has_momentum = options.optimizer != "adamw"
    need = Need(["nesterov"], has_momentum, "the optimiser is adamw", ["optimizer"])
    refuse_unmet_needs(options, [need])


def _claim(output: OutputFolder, options: HardenOptions) -> None:
    """Refuse, before any work, an output folder in which a file of the user's would be replaced."""
    places = [(output.path / name).resolve() for name in (*_FILES, MODEL_FOLDER, _BEFORE, _AFTER)]
    inputs = [options.target, options.model] if isinstance(options, HardenCommand) else []
    for name in filter(None, inputs):
        path = Path(name).expanduser().resolve()
        is_the_folder = path == output.path.resolve() and (path / WEIGHTS).exists()
        if path.exists() and (is_the_folder or any(map(path.is_relative_to, places))):
            raise ValueError(f"--out {output.path} would replace {name}. Choose another folder.")
    output.refuse_existing(WEIGHTS)
    output.claim(_FILES)


def _with_checked_input(trainable: TrainableCopy, options: HardenOptions) -> AuditedModel:
    """Log how the original model was opened, and refuse it if its preprocessing is wrong."""
    audited = _with_test_images(trainable.opened, options)
    for text in audited.notes:
        note(text)
    return replace(audited, checked=trainable.splits.unseen).with_checked_input()


def _rehearse(fine_tuning: FineTuning, given: FromFlags | FromMemory, output: OutputFolder) -> None:
    """Try one step of training and one export, so that neither can fail after the long work."""
    trainable = fine_tuning.trainable
    with trainable.refusing("cannot be trained"):
        fine_tuning.try_a_step()
    with trainable.refusing("cannot be written as it came"), exported(trainable, given) as export:
        check_export(trainable, export)
    place = output.path / MODEL_FOLDER
    is_needed = any(name.startswith(f"{MODEL_FOLDER}/") for name in export.files)
    if (
        is_needed
        and place.exists()
        and not (place.is_dir() and HARDENING_RECORD.is_in(output.path))
    ):
        raise ValueError(f"{place} was not written by this command. Choose another --out.")
    output.claim(export.files)
    trainable.restore(trainable.original)
    trainable.publish()


def _with_test_images(opened: OpenedModel, options: HardenOptions) -> AuditedModel:
    return AuditedModel.of(opened, opened.data.test.sample(options.attack_images))


def _audit(audited: AuditedModel, options: HardenOptions, eps: float, work: Work) -> AuditReport:
    plan = Audit([eps], options.norm, seed=options.seed, effort=options.effort, work=work)
    return audited.findings(plan).reports[0]


def _right_on_test_images(opened: OpenedModel) -> Tensor:
    with under_attack(opened.model, seed=0) as guarded:
        return correct(guarded, opened.prepared(opened.data.test))


def _write(report: HardeningReport, model_files: dict[str, Content], output: OutputFolder) -> None:
    """Write the report, the audits and the model, and move any earlier result to earlier/."""
    figure = history_figure(report.history)
    files: dict[str, Content] = {
        HARDENING_RECORD.file: HARDENING_RECORD.encoded(report._record()),
        PAGE: hardening_page(report, figure),
        _HISTORY_TABLE: history_table(report.history),
        _HISTORY_FIGURE: figure,
        **Findings([report.before]).files(_BEFORE),
        **model_files,
    }
    if report.after:
        files |= Findings([report.after]).files(_AFTER)
    found = (f"{MODEL_FOLDER}/{path.name}" for path in output.path.glob(f"{MODEL_FOLDER}/*"))
    output.replace(files, [*_FILES, *filter(output.is_own, found)], keeps_earlier=True)
    output.keeps_work = report.failure is not None


# These say how a command finds and reads files, or how it ends.
_COMMAND_ONLY = (
    *("target", "model", "weights_key", "dataset", "validation_set", "image_size"),
    *("timeout", "traceback", *FileFormat.model_fields),
)
_BATCH = 64


def harden(
    model: nn.Module, train: Any, test: Any, *, validation: Any = None, **arguments: Any
) -> HardeningReport:
    """Harden a copy of `model`, as `gccs harden` does.

    The model and the random state stay as they were. Bad input raises `ValueError` before any work.

    Args:
        model: Any classifier that `audit` takes, if it can be trained. It is taken as it is, so
            pass `mean` and `std` if it expects normalised images.
        train: A data set or a loader of images in [0, 1] and their labels, or one such pair of
            tensors. It needs images of every class of the model.
        test: Images that the model has not seen, in any of those forms.
        validation: More unseen images, on which the result is chosen. By default it is chosen on
            half of `test`, and the report is on the other half.
        **arguments: They are named like the flags, with underscores: `eps=2 / 255` or
            `max_clean_drop=0.05`. With `out`, the command's files are written there, and an
            interrupted call goes on from its work.
    """
    if moot := [name for name in _COMMAND_ONLY if arguments.get(name) is not None]:
        advice = " Pass the images as validation=." if moot[0] == "validation_set" else ""
        raise ValueError(f"{moot[0]} is for the command alone, which reads files.{advice}")
    model = as_module(model)
    home = placement(model)[0]
    device = str(arguments.get("device") or home)
    options = read_options(HardenOptions, arguments | {"device": device})
    with _folder(options.out) as out, torch.inference_mode(mode=False), torch.enable_grad():
        reload_edited_modules()
        with seeded(options.seed, chosen_device(options.device)):
            sets = {"train": _data_set(train, "train"), "test": _data_set(test, "test")}
            if validation is not None:
                sets["validation"] = _data_set(validation, "validation")
            report = run_hardening(FromMemory(options, model, sets), out, Workers())
    assert report is not None
    if report.model is not None:
        set_mode(report.model.to(home), training=False)
    return report


@contextmanager
def _folder(out: Path | None) -> Iterator[Path]:
    """Yield the caller's output folder, or else a temporary one."""
    if out is not None:
        yield out
        return
    with TemporaryDirectory() as folder:
        try:
            yield Path(folder)
        except BaseException as error:
            vars(error).pop("__notes__", None)  # They point to work that goes with the folder.
            raise


def _data_set(images: Any, name: str) -> Any:
    """Return the images as a data set: the caller's own if possible, to keep its transforms."""
    items = images
    if isinstance(images, torch_data.DataLoader):
        items = images.dataset
        if _gives_each_item(images) and _has_pairs(items):
            return items
    elif _has_pairs(images):
        return images
    elif isinstance(images, torch_data.Dataset):
        images = torch_data.DataLoader(images, _BATCH)
    try:
        chunks = [(x.cpu().clone(), y.cpu()) for x, y in Chunks(images, None)]
    except (ValueError, TypeError) as error:
        raise ValueError(f"Cannot read {name}: {error}") from error
    read: Any = torch_data.TensorDataset(*map(torch.cat, zip(*chunks, strict=True)))
    read.classes = getattr(items, "classes", None)
    return read


def _gives_each_item(loader: torch_data.DataLoader[Any]) -> bool:
    """Say whether a loader yields its whole data set, with no sampler or collate of its own."""
    plain = torch_data.SequentialSampler, torch_data.RandomSampler
    return (
        type(loader) is torch_data.DataLoader
        and type(loader.sampler) in plain
        and loader.batch_size is not None
        and len(loader.sampler) == len(loader.dataset)  # type: ignore[arg-type]
        and loader.collate_fn is torch_data.default_collate
    )


def _has_pairs(items: Any) -> bool:
    """Say whether indexing `items` gives one image and its label."""
    is_indexed = hasattr(items, "__getitem__") and hasattr(items, "__len__")
    if not is_indexed or isinstance(items, torch_data.IterableDataset | dict) or not len(items):
        return False
    first = items[0]
    return isinstance(first, tuple | list) and len(first) == 2 and getattr(first[0], "ndim", 3) != 4


show_options(harden, (name for name in HardenOptions.model_fields if name not in _COMMAND_ONLY))
