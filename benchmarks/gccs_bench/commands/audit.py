"""`gccs audit`."""

from dataclasses import dataclass, replace
from pathlib import Path

import platformdirs
import torch
from torch import nn

from gccs_adapters.attacks import Threat, perturb
from gccs_adapters.guard import Guarded
from gccs_plugin import __version__
from gccs_plugin.threat_models.norms import NORMS
from gccs_plugin.torch_guards.weights import weights_digest

from ..attacks import AutoAttack
from ..auditing import Audit, AuditReport, Findings, Journal, Targets, prepare_folder
from ..data import ImagesInMemory, Split
from ..experiment import AuditCommand, check_own_options
from ..preparation import check_budgets, chosen_device, chosen_kernels, usual_eps
from ..training import correct
from ..user_models import Audited, audited_models
from ._comparison import ModelComparison, folder_names, prepare_comparison
from ._failure import Failure
from ._gate import Baseline, reasons_to_fail
from ._printing import show


def run(options: AuditCommand, command_line: str) -> str:
    with chosen_kernels(options.deterministic):
        return _audit(options)


@dataclass(frozen=True)
class _Job:
    audited: Audited
    surrogate: nn.Module | None
    targets: Targets | None
    folder: Path | None
    journal: Journal


def _audit(options: AuditCommand) -> str:
    _check_options(options)
    baseline = Baseline.read(options)
    models = audited_models(options, chosen_device(options.device))
    budgets = _budgets(options, models[0], baseline)
    if baseline:
        baseline.check(models[0], budgets)
    jobs = _jobs(options, models)
    for audited in models:
        show("\n".join([*[audited.opened.name] * (len(models) > 1), *audited.notes, ""]))
    for audited in models[1:]:  # A wrong input should not wait for the other models' audits.
        audited.check_input()

    found = [_findings(job, budgets) for job in jobs]
    names = [audited.opened.name for audited in models]
    texts, comparison = [str(found[0])], None
    if len(models) > 1:
        comparison = ModelComparison.of(models, found)
        texts = [f"{name}\n{one}" for name, one in zip(names, found, strict=True)]
        texts.append(str(comparison))
    texts += [baseline.summary(found[0])] if baseline else []
    if options.out:
        try:
            texts.append(_saved(options, jobs, found, comparison))
        except OSError as error:
            reason = f"error: cannot write to {options.out}: {error}"
            raise Failure("\n\n".join(texts), reason, 2) from error
    for job in jobs:
        job.journal.discard()
    reasons = [
        f"{name}: {reason}" if comparison else reason
        for name, findings in zip(names, found, strict=True)
        for reason in reasons_to_fail(options, findings, baseline)
    ]
    if reasons:
        raise Failure("\n\n".join(texts), f"failed: {'; '.join(reasons)}.", 1)
    return "\n\n".join(texts)


def _check_options(options: AuditCommand) -> None:
    check_own_options(options, ())
    norm = NORMS[options.norm]()
    needs_budget = options.min_robust is not None or options.attacks or len(options.target) > 1
    check_budgets(options.eps if needs_budget and not options.baseline else options.eps or (), norm)
    if options.attacks:
        AutoAttack().threat(Threat(norm, 0), 0)
        if options.target_class is not None:
            raise ValueError("AutoAttack is not targeted, so it does not go with --target-class.")


def _budgets(options: AuditCommand, audited: Audited, baseline: Baseline | None) -> list[float]:
    if options.eps:
        return list(options.eps)
    if baseline:
        return list(baseline.reports)
    return [usual_eps(audited.data.name)] * NORMS[options.norm].has_usual_eps


def _jobs(options: AuditCommand, models: list[Audited]) -> list[_Job]:
    """It also makes every check that is left, and the folders."""
    out, jobs = options.out, []
    work = out / "work" if out else platformdirs.user_cache_path("gccs-plugin") / "audits"
    for audited, name in zip(models, folder_names(models), strict=True):
        surrogate = audited.surrogate(options.surrogate) if options.surrogate else None
        if options.attacks:
            AutoAttack().check(audited.outputs)
        weights = audited.opened.weights_sha256, surrogate and weights_digest(surrogate)
        journal = Journal(work, [__version__, weights, str(audited.device)])
        folder = out / name if out and len(models) > 1 else out
        jobs.append(
            _Job(audited, surrogate, Targets.checked(audited.target_class()), folder, journal)
        )
    if out and len(models) > 1:
        prepare_comparison(out, options.overwrite)
    for folder in filter(None, (job.folder for job in jobs)):
        prepare_folder(folder, options.overwrite)
    return jobs


def _findings(job: _Job, budgets: list[float]) -> Findings:
    audited, options = job.audited, job.audited.options
    plan = Audit(
        budgets,
        options.norm,
        options.batch_size,
        options.seed,
        options.effort,
        targets=job.targets,
        finds_distances=not options.eps,
        journal=job.journal,
    )
    findings = audited.findings(plan, job.surrogate)
    reports = [
        replace(report, _survived_autoattack=_survivors_of_autoattack(audited, report))
        for report in findings.reports
    ]
    return Findings(reports, findings.distances)


def _survivors_of_autoattack(audited: Audited, report: AuditReport) -> torch.Tensor | None:
    if not (audited.options.attacks and report.eps):
        return None
    x, y = audited.images.tensors()
    threat = Threat(NORMS[report.norm](), report.eps)
    examples = perturb(AutoAttack(), audited.model, x, y, threat, seed=audited.options.seed)
    return report.correct & correct(
        Guarded(audited.model), Split.whole(ImagesInMemory(examples), y)
    )


def _saved(
    options: AuditCommand,
    jobs: list[_Job],
    found: list[Findings],
    comparison: ModelComparison | None,
) -> str:
    lines = []
    for job, findings in zip(jobs, found, strict=True):
        assert job.folder is not None
        kept = findings.save(job.folder, options.overwrite)
        lines.append(f"Wrote audit.json, audit.html, images.csv and the examples to {job.folder}")
        lines += [f"The audit that was there is now in {kept}"] if kept else []
    if comparison and options.out:
        lines.append(f"Wrote {comparison.save(options.out, options.overwrite)}")
    return "\n".join(lines)
