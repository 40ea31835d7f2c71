"""Hardening from start to end: audit, train, choose an interpolation, export, and audit again."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from gccs_adapters.guard import under_attack
from gccs_plugin.threat_models.norms import NORMS
from gccs_plugin.torch_guards.kernels import uncompiled
from gccs_plugin.torch_guards.memory import batch_limit

from ..auditing import AUDIT_RECORD, Audit, AuditedModel, AuditReport, Findings, audit_names
from ..data import correct
from ..defenses import Need, refuse_unmet_needs
from ..experiment import HardenOptions, check_own_options
from ..measures import check_budgets
from ..models import CHECKPOINT, MODEL_FOLDER, WEIGHTS, OpenedModel
from ..rendering import note
from ..storage import Content, OutputFolder, Work, output_folder
from ..training import history_figure, history_table
from ..workers import Workers, chosen_device, chosen_kernels
from ._delivery import check_export, exported
from ._given import FromFlags, FromMemory
from ._images import split_images
from ._page import hardening_page
from ._recipes import Ingredients, recipe_for
from ._record import HARDENING_RECORD
from ._report import HardeningReport
from ._search import FineTuning, InterpolationSearch
from ._subject import TrainableCopy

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
        chosen_kernels(options.deterministic),
        batch_limit(options.batch_limit),
        # Attacks keep changing the batch size and the mode, and each change would compile again.
        nullcontext() if options.compile else uncompiled(),
        output_folder(
            out, "hardening", _RECORDS, options.overwrite, workers, command=options
        ) as output,
    ):
        if workers.is_main:
            _claim(output, given.inputs)
        device = chosen_device(options.device)
        opened = given.open(device)
        trainable = TrainableCopy(opened, split_images(opened, options), device)
        recipe = recipe_for(trainable, options, ingredients or Ingredients())
        fine_tuning = FineTuning(trainable, recipe, options, output.work)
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


def _claim(output: OutputFolder, inputs: list[str]) -> None:
    """Refuse, before any work, whatever would cost the user a file."""
    places = [(output.path / name).resolve() for name in (*_FILES, MODEL_FOLDER, _BEFORE, _AFTER)]
    for name in inputs:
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
