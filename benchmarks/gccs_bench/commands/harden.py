"""`gccs harden`."""

from dataclasses import replace

from gccs_plugin import __version__
from gccs_plugin.threat_models.norms import NORMS
from gccs_plugin.torch_guards.weights import weights_digest

from ..auditing import Audit, AuditReport, Journal
from ..experiment import HardenCommand, check_own_options
from ..hardening import Change, HardeningFolder, HardeningReport, RecipeSearch, Subject
from ..preparation import check_budgets, chosen_device, chosen_kernels, usual_eps
from ..progress import note, tick
from ..training import correct
from ..workers import Workers, joined_workers
from ._failure import Failure


def run(options: HardenCommand, command_line: str) -> str:
    with chosen_kernels(options.deterministic), joined_workers(options.timeout) as workers:
        text, failure = _harden(options, workers)
    if failure:  # Only now, or the other processes would take it for a crash.
        advice = "The training is kept, so a larger --max-clean-drop repeats none of it."
        raise Failure(text, f"failed: {failure}. Try a smaller --eps or more images. {advice}", 1)
    return text


def _harden(options: HardenCommand, workers: Workers) -> tuple[str, str | None]:
    check_own_options(options, [options.defense] if options.defense else [])
    check_budgets(None if options.eps is None else [options.eps], NORMS[options.norm]())
    if options.eps == 0:
        raise ValueError("--eps must be above zero.")
    folder = HardeningFolder(options.out, options.overwrite)
    if workers.is_main:
        folder.check(options.target)
    subject = Subject(options, chosen_device(options.device))
    eps = options.eps or usual_eps(subject.audited.data.name)
    search = RecipeSearch(subject, options, eps, folder, workers)
    journal = Journal(options.out / "work", [__version__, search.key])
    for text in subject.notes if workers.is_main else ():
        note(text)

    if not workers.is_main:
        search.run(given_right=None)
        return "", None
    before = _audit(subject, eps, journal, checks_input=True)
    right_before = correct(subject.model.eval(), subject.test)
    selection = search.run(right_before)
    report = HardeningReport(
        subject.audited.opened.name,
        subject.notes,
        search.settings,
        options.max_clean_drop,
        selection,
        search.history(selection.chosen),
        before,
    )
    weights = None
    if selection.chosen:
        right_after, weights = search.adopt(selection.chosen), subject.weights()
        subject.audited.opened = replace(
            subject.audited.opened,
            name=f"{report.model}, hardened",
            weights_sha256=weights_digest(subject.network),
        )
        after = _audit(subject, eps, journal, checks_input=False)
        report = replace(report, after=after, clean=Change.of(right_before, right_after))
    written = folder.save(report, subject, None if report.failure else weights)
    if not report.failure:
        folder.discard_work(journal)
    return f"{report}\n\n{written}", report.failure


def _audit(subject: Subject, eps: float, journal: Journal, checks_input: bool) -> AuditReport:
    audited, options = subject.audited, subject.audited.options
    plan = Audit([eps], options.norm, options.batch_size, options.seed, options.effort)
    plan.journal = journal
    with audited.model.register_forward_pre_hook(tick):
        return audited.findings(plan, checks_input=checks_input).reports[0]
