"""`gccs audit`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from gccs_adapters.attacks import AutoAttack, Threat, perturb
from gccs_adapters.guard import Guarded
from gccs_plugin.threat_models.norms import NORMS
from gccs_plugin.torch_guards.modules import placement

from ..auditing import (
    AUDIT_RECORD,
    Audit,
    AuditedModel,
    AuditReport,
    Findings,
    Targets,
    audit_names,
    audited_models,
)
from ..data import Dataset, ImagesInMemory, Split, correct
from ..experiment import AuditCommand, check_own_options
from ..measures import check_budgets
from ..storage import Content, OutputFolder, Work, cached_work, output_folder
from ..workers import chosen_device, chosen_kernels
from ._comparison import COMPARISON_RECORD, ModelComparison, beside_the_others, folder_names
from ._ending import Failure, show
from ._gate import SavedAudit, reasons_to_fail


def run(options: AuditCommand, command_line: str) -> str:
    _check_options(options)
    baseline = SavedAudit.read(options)
    with chosen_kernels(options.deterministic), _storage(options) as (output, work):
        models = audited_models(options, chosen_device(options.device))
        budgets = _budgets(options, models[0].opened.data, baseline)
        folders = folder_names(models) if models[1:] else [""]
        old = [name for folder in folders for name in audit_names(folder)]
        if output:
            output.claim([*old, COMPARISON_RECORD.file] if models[1:] else old)
        if baseline:
            baseline.check(models[0], budgets, _target(options, models[0]))
        plans = [_plan(options, audited, budgets, work) for audited in models]
        names = [audited.opened.source.name for audited in models]
        for name, audited in zip(names, models, strict=True):
            show("\n".join([name, *audited.notes, ""] if models[1:] else [*audited.notes, ""]))
        # A wrong input should not wait for the other models' audits.
        models = [audited.with_checked_input(options.batch_size) for audited in models]

        found = [_findings(options, one, *plan) for one, plan in zip(models, plans, strict=True)]
        texts, files = [str(found[0])], dict[str, Content]()
        if models[1:]:
            comparison = ModelComparison.of(models, found, options)
            texts = [f"{name}\n{one}" for name, one in zip(names, found, strict=True)]
            texts.append(str(comparison))
            files[COMPARISON_RECORD.file] = COMPARISON_RECORD.encoded(comparison)
        if baseline:
            texts.append(baseline.summary(found[0]))
        if output:
            for at, folder in enumerate(folders):
                others = beside_the_others(names, found, at) if models[1:] else []
                files |= found[at].files(folder, others)
            texts.append(_saved(output, files, old, "\n\n".join(texts)))
    reasons = [
        f"{name}: {reason}" if models[1:] else reason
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


@contextmanager
def _storage(options: AuditCommand) -> Iterator[tuple[OutputFolder | None, Work | None]]:
    if options.out:
        records = AUDIT_RECORD, COMPARISON_RECORD
        with output_folder(options.out, "audit", records, options.overwrite) as output:
            yield output, output.work
    else:
        with cached_work(options) as work:
            yield None, work


def _budgets(options: AuditCommand, data: Dataset, baseline: SavedAudit | None) -> list[float]:
    if options.eps:
        return list(options.eps)
    if baseline:
        return list(baseline.reports)
    return [data.usual_eps] if NORMS[options.norm].has_usual_eps else []


def _target(options: AuditCommand, audited: AuditedModel) -> int | None:
    return None if options.target_class is None else audited.label_of(options.target_class)


def _plan(
    options: AuditCommand, audited: AuditedModel, budgets: list[float], work: Work | None
) -> tuple[Audit, nn.Module | None]:
    """With the surrogate, if there is one. It makes every check that is left."""
    opened = audited.opened
    surrogate, identity = opened.surrogate(options.surrogate) if options.surrogate else (None, [])
    if options.attacks:
        AutoAttack().check(opened.outputs)
    plan = Audit(
        budgets,
        options.norm,
        options.batch_size,
        options.seed,
        options.effort,
        targets=Targets.checked(_target(options, audited)),
        finds_distances=not options.eps,
        work=work and work.under(opened.identity, identity, placement(opened.model)[0].type),
    )
    return plan, surrogate


def _findings(
    options: AuditCommand, audited: AuditedModel, plan: Audit, surrogate: nn.Module | None
) -> Findings:
    findings = audited.findings(plan, surrogate)
    if not options.attacks:
        return findings
    reports = [
        replace(one, survived_autoattack=_survivors_of_autoattack(audited, one, options.seed))
        for one in findings.reports
    ]
    return Findings(reports, findings.distances)


def _survivors_of_autoattack(
    audited: AuditedModel, report: AuditReport, seed: int
) -> torch.Tensor | None:
    if not report.eps:
        return None
    model, (x, y) = audited.opened.model, audited.images.tensors()
    threat = Threat(NORMS[report.norm](), report.eps)
    examples = perturb(AutoAttack(), model, x, y, threat, seed=seed)
    return report.correct & correct(Guarded(model), Split.whole(ImagesInMemory(examples), y))


def _saved(output: OutputFolder, files: dict[str, Content], old: list[str], results: str) -> str:
    try:
        kept = output.replace(files, old, keeps_earlier=not output.overwrite)
    except (OSError, ValueError) as error:
        reason = f"error: cannot write to {output.path}: {error}"
        raise Failure(results, reason, 2) from error
    written = f"Wrote audit.json, audit.html, images.csv and the examples to {output.path}"
    if COMPARISON_RECORD.file in files:
        written = f"Wrote {COMPARISON_RECORD.file} and each model's audit to {output.path}"
    return f"{written}\nThe audit that was there is now in {kept}" if kept else written
