"""Hardening from start to end: audit, train, choose a blend, write it, and audit the files."""

from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from torch import Tensor, nn

from gccs_adapters.guard import under_attack
from gccs_plugin.threat_models.norms import NORMS
from gccs_plugin.torch_guards.kernels import uncompiled

from ..auditing import AUDIT_RECORD, Audit, AuditedModel, AuditReport, Findings, audit_names
from ..data import correct
from ..experiment import HardenCommand, check_own_options
from ..measures import check_budgets
from ..models import CHECKPOINT, MODEL_FOLDER, WEIGHTS, OpenedModel
from ..rendering import note, tick
from ..storage import Content, OutputFolder, Work, output_folder
from ..training import history_figure, history_table
from ..workers import Workers, chosen_device, chosen_kernels
from ._delivery import Delivery, delivery_in
from ._given import FromFlags, FromMemory
from ._images import divide
from ._page import hardening_page
from ._recipes import Ingredients
from ._record import HARDENING_RECORD
from ._report import HardeningReport
from ._search import RecipeSearch
from ._subject import Subject

PAGE, _HISTORY_TABLE, _HISTORY_FIGURE = "report.html", "history.csv", "history.png"
_BEFORE, _AFTER = "before", "after"
_FILES = [
    *(WEIGHTS, PAGE, CHECKPOINT, _HISTORY_TABLE, _HISTORY_FIGURE, HARDENING_RECORD.file),
    *audit_names(_BEFORE),
    *audit_names(_AFTER),
]


def run_hardening(
    options: HardenCommand,
    workers: Workers,
    in_memory: FromMemory | None = None,
    ingredients: Ingredients | None = None,
) -> HardeningReport | None:
    """None in every process but the main one. `in_memory` replaces the model and data named."""
    _check_options(options)
    given, records = in_memory or FromFlags(), (HARDENING_RECORD, AUDIT_RECORD)
    with (
        chosen_kernels(options.deterministic),
        output_folder(options.out, "hardening", records, options.overwrite, workers) as output,
    ):
        if workers.is_main:
            _claim(output, [] if in_memory else [options.target, options.model])
        opened = given.open(options, device := chosen_device(options.device))
        # Attacks keep changing the batch size and the mode, and each change would compile again.
        with nullcontext() if options.compile else uncompiled():
            subject = Subject(opened, divide(opened, options), device)
            eps = options.eps or opened.data.usual_eps
            search = RecipeSearch(subject, options, eps, output.work, ingredients or Ingredients())
            if not workers.is_main:
                search.run()
                return None
            with delivery_in(output.path, subject, given) as delivery:
                report = _hardened(search, delivery, output, eps)
                _write(report, delivery, output)
    return report


def _hardened(
    search: RecipeSearch, delivery: Delivery, output: OutputFolder, eps: float
) -> HardeningReport:
    subject, options = search.subject, search.options
    given = _audited(subject.opened, options)
    for text in given.notes:
        note(text)
    given = replace(given, checked=subject.division.unseen).with_checked_input()
    _rehearse(search, delivery, output)

    work = output.work.under("audit", subject.opened.identity, subject.division.kept)
    before, was_right = _audit(given, options, eps, work), _right(subject.opened)
    selection = search.run()
    names, kept = subject.opened.output_names, set(subject.division.kept)
    report = HardeningReport(
        subject.opened.source.name,
        options.max_clean_drop,
        selection,
        search.settings,
        search.history(selection.chosen),
        given.notes,
        subject.division.description,
        [name for at, name in enumerate(names) if at not in kept],
        before,
    )
    if (chosen := selection.chosen) is None:
        return report

    search.adopt(chosen.recipe, chosen.share)
    written = delivery.write()
    after = _audit(_audited(written, options), options, eps, search.work.under("audit", chosen))
    labels = written.prepared(written.data.test).labels
    report = report._with_result(after, was_right, _right(written), labels)
    return replace(report, model=written.source.network, files=list(delivery.files()))


def _check_options(options: HardenCommand) -> None:
    check_own_options(options, [options.defense] if options.defense else [])
    check_budgets(None if options.eps is None else [options.eps], NORMS[options.norm]())
    if options.eps == 0:
        raise ValueError("--eps must be above zero.")


def _claim(output: OutputFolder, inputs: list[str | None]) -> None:
    """Refuse, before any work, whatever would cost the user a file."""
    places = [(output.path / name).resolve() for name in (*_FILES, MODEL_FOLDER, _BEFORE, _AFTER)]
    for name in filter(None, inputs):
        path = Path(name).expanduser().resolve()
        is_the_folder = path == output.path.resolve() and (path / WEIGHTS).exists()
        if path.exists() and (is_the_folder or any(map(path.is_relative_to, places))):
            raise ValueError(f"--out {output.path} would replace {name}. Choose another folder.")
    output.refuse_existing(WEIGHTS)
    output.claim(_FILES)


def _rehearse(search: RecipeSearch, delivery: Delivery, output: OutputFolder) -> None:
    """One step of training and one delivery, so that neither can fail after the long work."""
    subject = search.subject
    with subject.refusing("cannot be trained"):
        search.try_a_step()
    with subject.refusing("cannot be written as it came"):
        delivery.check()
    place = output.path / MODEL_FOLDER
    is_ours = place.is_dir() and HARDENING_RECORD.is_in(output.path)
    if (delivery.folder / MODEL_FOLDER).exists() and place.exists() and not is_ours:
        raise ValueError(f"{place} was not written by this command. Choose another --out.")
    output.claim(delivery.files())
    subject.restore(subject.original)
    subject.publish()


def _audited(opened: OpenedModel, options: HardenCommand) -> AuditedModel:
    return AuditedModel.of(opened, opened.data.test.sample(options.attack_images))


def _audit(audited: AuditedModel, options: HardenCommand, eps: float, work: Work) -> AuditReport:
    plan = Audit([eps], options.norm, seed=options.seed, effort=options.effort, work=work)
    watched = nn.Sequential(audited.opened.model)  # A scripted model takes no hook itself.
    watched.register_forward_pre_hook(tick)
    return replace(audited, opened=replace(audited.opened, model=watched)).findings(plan).reports[0]


def _right(opened: OpenedModel) -> Tensor:
    """For each test image."""
    with under_attack(opened.model, seed=0) as guarded:
        return correct(guarded, opened.prepared(opened.data.test))


def _write(report: HardeningReport, delivery: Delivery, output: OutputFolder) -> None:
    figure = history_figure(report.history) if report.history else None
    files: dict[str, Content] = {
        HARDENING_RECORD.file: HARDENING_RECORD.encoded(report._record()),
        PAGE: hardening_page(report, figure),
        **Findings([report.before]).files(_BEFORE),
    }
    if figure:
        files |= {_HISTORY_TABLE: history_table(report.history), _HISTORY_FIGURE: figure}
    if report.after:
        files |= Findings([report.after]).files(_AFTER) | delivery.files()
    found = (f"{MODEL_FOLDER}/{path.name}" for path in output.path.glob(f"{MODEL_FOLDER}/*"))
    # Earlier weights must not be taken for this run's, nor be lost if this run has none.
    keeps_earlier = (output.path / WEIGHTS).exists() or not output.overwrite
    output.replace(files, [*_FILES, *filter(output.is_own, found)], keeps_earlier)
    output.keeps_work = report.failure is not None
