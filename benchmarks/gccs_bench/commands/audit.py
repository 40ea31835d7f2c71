"""`gccs audit`."""

from dataclasses import replace

import torch

from gccs_adapters.attacks import Threat, perturb
from gccs_adapters.guard import Guarded
from gccs_plugin.threat_models.norms import NORMS

from ..attacks import AutoAttack
from ..auditing import AuditReport, curve, prepare_folder, save_reports
from ..data import ImagesInMemory, Split, load_test_set
from ..experiment import AuditCommand, check_own_options
from ..preparation import (
    check_budgets,
    chosen_device,
    chosen_kernels,
    user_model_options,
    usual_eps,
)
from ..training import correct
from ..user_models import ModelOptions, open_model
from ..warning import first_of_each_kind
from ._audited import Audited
from ._failure import Failure


def run(options: AuditCommand, command_line: str) -> str:
    with chosen_kernels(options.deterministic):
        return _audit(options)


def _audit(options: AuditCommand) -> str:
    check_own_options(options, ())
    norm = NORMS[options.norm]()
    check_budgets(options.eps, norm)
    model_options, device = (
        user_model_options(options, options.model),
        chosen_device(options.device),
    )
    data = load_test_set(options.dataset, options.data_dir)
    audited = Audited(
        options.target, model_options, data, options.image_size, options.attack_images, device
    )
    surrogate = None
    if options.surrogate:
        hints = data.shape, audited.outputs
        surrogate = audited.prepared(
            open_model(options.surrogate, ModelOptions(options.model), *hints)
        )
    if options.attacks:
        AutoAttack().threat(Threat(norm, 0), 0)
        AutoAttack().check(audited.outputs)
    if options.out:
        prepare_folder(options.out, options.overwrite)

    reports = curve(
        audited.model,
        audited.images.batches(options.batch_size),
        eps=options.eps or [usual_eps(data.name)],
        surrogate=surrogate,
        **{key: getattr(options, key) for key in ("norm", "batch_size", "seed", "effort")},
    )
    reports = [_with_data_facts(report, audited) for report in reports]
    texts, worst = ["\n".join(audited.notes)], []
    for report in reports:
        texts.append(str(report))
        survived = report.survived
        if options.attacks and report.eps:
            theirs = _survivors_of_autoattack(audited, report, options.seed)
            survived = survived & theirs
            texts[-1] += (
                f"\nAutoAttack  {_share(theirs):.1%}; with the audit {_share(survived):.1%}"
            )
        worst.append(_share(survived))

    text = "\n\n".join(texts)
    if options.out:
        try:
            kept = save_reports(
                reports, options.out, audited.notes, audited.sources, options.overwrite
            )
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


def _share(outcomes: torch.Tensor) -> float:
    return int(outcomes.sum()) / len(outcomes)


def _with_data_facts(report: AuditReport, audited: Audited) -> AuditReport:
    # What the data set says of a fault is more exact than what the audit saw of it.
    warnings = first_of_each_kind([*reversed(audited.warnings), *reversed(report.warnings)])
    return replace(report, warnings=warnings[::-1], class_names=audited.class_names)


def _survivors_of_autoattack(audited: Audited, report: AuditReport, seed: int) -> torch.Tensor:
    x, y = audited.images.tensors()
    threat = Threat(NORMS[report.norm](), report.eps)
    examples = perturb(AutoAttack(), audited.model, x, y, threat, seed=seed)
    return report.correct & correct(
        Guarded(audited.model), Split.whole(ImagesInMemory(examples), y)
    )
