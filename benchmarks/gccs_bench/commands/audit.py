"""`gccs audit`."""

from dataclasses import replace

import torch

from gccs_adapters.attacks import Threat, perturb
from gccs_adapters.guard import Guarded
from gccs_plugin.threat_models.norms import NORMS

from ..attacks import AutoAttack
from ..auditing import Audit, AuditReport, Chunks, prepare_folder, save_reports
from ..data import ImagesInMemory, Split
from ..experiment import AuditCommand, check_own_options
from ..preparation import check_budgets, chosen_device, chosen_kernels, usual_eps
from ..training import correct
from ..user_models import Audited
from ..warning import first_of_each_kind
from ._failure import Failure
from ._printing import show


def run(options: AuditCommand, command_line: str) -> str:
    with chosen_kernels(options.deterministic):
        return _audit(options)


def _audit(options: AuditCommand) -> str:
    check_own_options(options, ())
    norm = NORMS[options.norm]()
    check_budgets(options.eps, norm)
    audited = Audited(options, chosen_device(options.device))
    surrogate = audited.surrogate(options.surrogate) if options.surrogate else None
    if options.attacks:
        AutoAttack().threat(Threat(norm, 0), 0)
        AutoAttack().check(audited.outputs)
    if options.out:
        prepare_folder(options.out, options.overwrite)

    show("\n".join([*audited.notes, ""]))
    budgets = list(options.eps or [usual_eps(audited.data.name)])
    plan = Audit(budgets, options.norm, options.batch_size, options.seed, options.effort)
    chunks = Chunks(audited.images.batches(options.batch_size), None)
    reports = plan.run(audited.model, chunks, surrogate, audited.check)
    reports = [_completed(report, audited) for report in reports]
    worst = [_worst_case(report) for report in reports]

    text = "\n\n".join(map(str, reports))
    if options.out:
        try:
            kept = save_reports(reports, options.out, options.overwrite)
        except OSError as error:
            raise Failure(text, f"error: cannot write to {options.out}: {error}", 2) from error
        text += f"\n\nWrote audit.json, audit.html and the examples to {options.out}"
        if kept:
            text += f"\nThe audit that was there is now in {kept}"
    if options.min_robust is not None and min(worst) < options.min_robust:
        reason = f"the worst case, {min(worst):.1%}, is below {options.min_robust:.1%}"
        raise Failure(text, f"failed: {reason}.", 1)
    kinds = dict.fromkeys(warning.kind for report in reports for warning in report.warnings)
    if options.fail_on_warning and kinds:
        raise Failure(text, f"failed: it drew warnings ({', '.join(kinds)}).", 1)
    return text


def _worst_case(report: AuditReport) -> float:
    theirs = report._survived_autoattack
    survived = report.survived if theirs is None else report.survived & theirs
    return int(survived.sum()) / len(survived)


def _completed(report: AuditReport, audited: Audited) -> AuditReport:
    # What the data set says of a fault is more exact than what the audit saw of it.
    warnings = first_of_each_kind([*reversed(audited.warnings), *reversed(report.warnings)])
    options, theirs = audited.options, None
    if options.attacks and report.eps:
        theirs = _survivors_of_autoattack(audited, report, options.seed)
    return replace(
        report,
        warnings=warnings[::-1],
        class_names=audited.class_names,
        _provenance=audited.provenance(),
        _survived_autoattack=theirs,
    )


def _survivors_of_autoattack(audited: Audited, report: AuditReport, seed: int) -> torch.Tensor:
    x, y = audited.images.tensors()
    threat = Threat(NORMS[report.norm](), report.eps)
    examples = perturb(AutoAttack(), audited.model, x, y, threat, seed=seed)
    return report.correct & correct(
        Guarded(audited.model), Split.whole(ImagesInMemory(examples), y)
    )
