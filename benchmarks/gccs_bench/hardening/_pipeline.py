"""Hardening from start to end: audit, train, choose a blend, audit again, and write."""

from dataclasses import replace
from pathlib import Path

import safetensors.torch

from gccs_plugin.torch_guards.weights import weights_digest

from ..auditing import AUDIT_RECORD, Audit, AuditedModel, AuditReport, Findings, audit_names
from ..data import correct
from ..experiment import HardenCommand
from ..rendering import note, tick
from ..storage import Content, OutputFolder, Work, output_folder
from ..training import history_figure, history_table
from ..workers import Workers, chosen_device
from ._report import HARDENING_RECORD, Change, HardeningReport
from ._search import RecipeSearch
from ._subject import Subject

WEIGHTS, PAGE = "weights.safetensors", "report.html"
_CHECKPOINT, _HISTORY_TABLE, _HISTORY_FIGURE = (
    "checkpoint.safetensors",
    "history.csv",
    "history.png",
)
_BEFORE, _AFTER = "before", "after"
_FILES = [
    *(WEIGHTS, PAGE, _CHECKPOINT, _HISTORY_TABLE, _HISTORY_FIGURE, HARDENING_RECORD.file),
    *audit_names(_BEFORE),
    *audit_names(_AFTER),
]


def run_hardening(options: HardenCommand, workers: Workers) -> HardeningReport | None:
    """None in every process but the main one."""
    records = HARDENING_RECORD, AUDIT_RECORD
    with output_folder(options.out, "hardening", records, options.overwrite, workers) as output:
        if workers.is_main:
            _claim(output, options.target)
        subject = Subject(options, chosen_device(options.device))
        eps = options.eps or subject.opened.data.usual_eps
        search = RecipeSearch(subject, options, eps, output.work)
        if not workers.is_main:
            search.run(given_right=None)
            return None
        for text in subject.audited.notes:
            note(text)

        before = _audit(subject.audited.with_checked_input(), options, eps, output.work)
        right_before = correct(subject.model.eval(), subject.test)
        selection = search.run(right_before)
        report = HardeningReport(
            subject.opened.source.name,
            subject.audited.notes,
            search.settings,
            options.max_clean_drop,
            selection,
            search.history(selection.chosen),
            before,
        )
        if selection.chosen:
            right_after = search.adopt(selection.chosen)
            after = _audit(_as_hardened(subject), options, eps, output.work)
            report = replace(report, after=after, clean=Change.of(right_before, right_after))

        # Earlier weights must not be taken for this run's, nor be lost if this run has none.
        keeps_earlier = (output.path / WEIGHTS).exists() or not options.overwrite
        output.replace(_files(report, subject), _FILES, keeps_earlier)
        output.keeps_work = report.failure is not None
        return report


def _claim(output: OutputFolder, target: str) -> None:
    """Refuse, before any work, whatever would cost the user a file."""
    given = Path(target).expanduser().resolve()
    places = ((output.path / name).resolve() for name in (*_FILES, _BEFORE, _AFTER))
    if any(given.is_relative_to(place) for place in places):
        raise ValueError(f"--out {output.path} would replace {target}. Choose another folder.")
    output.refuse_existing(WEIGHTS)
    output.claim(_FILES)


def _as_hardened(subject: Subject) -> AuditedModel:
    source = subject.opened.source
    source = replace(
        source, name=f"{source.name}, hardened", weights_sha256=weights_digest(subject.network)
    )
    return replace(subject.audited, opened=replace(subject.opened, source=source))


def _audit(audited: AuditedModel, options: HardenCommand, eps: float, work: Work) -> AuditReport:
    work = work.under("audit", audited.opened.identity)
    plan = Audit([eps], options.norm, seed=options.seed, effort=options.effort, work=work)
    with audited.opened.model.register_forward_pre_hook(tick):
        return audited.findings(plan).reports[0]


def _files(report: HardeningReport, subject: Subject) -> dict[str, Content]:
    figure = history_figure(report.history) if report.history else None
    files: dict[str, Content] = {
        HARDENING_RECORD.file: HARDENING_RECORD.encoded(report.record()),
        PAGE: report.page(figure),
        **Findings([report.before]).files(_BEFORE),
    }
    if figure:
        files |= {_HISTORY_TABLE: history_table(report.history), _HISTORY_FIGURE: figure}
    if report.after:
        files |= Findings([report.after]).files(_AFTER)
    if not report.failure:
        files[WEIGHTS] = safetensors.torch.save(subject.weights(), {"format": "pt"})
        if subject.opened.source.origin:
            files[_CHECKPOINT] = subject.checkpoint()
    return files
