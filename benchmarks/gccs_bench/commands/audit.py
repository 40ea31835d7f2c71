"""The command `gccs audit`, which audits one model or several and writes the results."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from gccs_adapters.attacks.base import perturb
from gccs_adapters.attacks.library import AutoAttack
from gccs_adapters.checks import Threat
from gccs_adapters.guard import Guarded
from gccs_adapters.memory import batch_limit
from gccs_plugin._support.networks import placement
from gccs_plugin.adversarial.norms import NORMS

from ..auditing.audit import Audit
from ..auditing.from_files import AuditedModel, audited_models
from ..auditing.reports import COMPARISON_RECORD, AuditReport
from ..auditing.saving import RECORDS, Findings, audit_names, earlier_audit, replace_audit
from ..data.dataset import DataSplits, ImagesInMemory, Split
from ..data.feed import correct
from ..defenses.unused_options import Need, needs_of_data, refuse_unmet_needs
from ..devices import chosen_device, chosen_kernels
from ..measures import check_budgets
from ..options.commands import AuditCommand
from ..options.parsing import check_own_options
from ..rendering.progress import tick
from ..storage.output import Content, OutputFolder, cached_work, output_folder
from ..storage.work import Work
from ..workers import Workers, joined_workers
from .comparison import (
    Baseline,
    beside_the_others,
    compared,
    comparison_text,
    folder_names,
    reasons_to_fail,
)
from .ending import Failure, show


def run(options: AuditCommand, command_line: str) -> str:
    """Audit the models, save the result under --out, and return the text to print."""
    _check_options(options)
    baseline = Baseline.read(options)
    with (
        chosen_kernels(repeat_exactly=options.deterministic),
        batch_limit(options.batch_size),
        joined_workers(options.timeout) as workers,
        _storage(options, workers) as (output, work),
    ):
        models = audited_models(options, chosen_device(options.device))
        _refuse_moot_options(options, models[0].opened.data)
        plans = [_plan(options, audited, baseline, work) for audited in models]
        if workers.is_main:
            if output:
                _claim(output, models, baseline)
            _introduce(models)
            # A wrong input should not wait for the other models' audits.
            models = [audited.with_checked_input(options.batch_size) for audited in models]
        found = [
            _findings(audited, plan, options, workers)
            for audited, plan in zip(models, plans, strict=True)
        ]
        if not workers.is_main:
            return ""

        text, files = _results(options, models, found)
        if baseline:
            text += f"\n\n{baseline.summary(found[0])}"
        if output:
            text += f"\n\n{_saved(output, files, text)}"
    # The gate comes last, or the other processes would take its failure for a crash.
    reasons = [
        f"{audited.opened.source.name}: {reason}" if len(models) > 1 else reason
        for audited, findings in zip(models, found, strict=True)
        for reason in reasons_to_fail(options, findings, baseline)
    ]
    if reasons:
        raise Failure(text, f"failed: {'; '.join(reasons)}.", 1)
    return text


def _check_options(options: AuditCommand) -> None:
    check_own_options(options, ())
    norm = NORMS[options.norm]()
    needs_budget = options.min_robust is not None or options.attacks or len(options.target) > 1
    if options.eps or (needs_budget and not options.baseline):
        check_budgets(options.eps, norm)
    if options.attacks:
        AutoAttack().threat(Threat(norm, 0), 0)
        if options.target_class is not None:
            raise ValueError("AutoAttack is not targeted, so it does not go with --target-class.")


def _refuse_moot_options(options: AuditCommand, data: DataSplits) -> None:
    needs = [
        Need(["overwrite"], bool(options.out), "there is no --out", ["out"]),
        Need(["attacks", "surrogate"], not options.eps or any(options.eps), "--eps is 0", ["eps"]),
    ]
    if not options.trained_on:
        # Even built-in images are resized for a model that takes another size.
        for need in needs_of_data(data, reads_other_files=False):
            needs.append(replace(need, options=set(need.options) - {"resize"}))
    refuse_unmet_needs(options, needs)


@contextmanager
def _storage(
    options: AuditCommand, workers: Workers
) -> Iterator[tuple[OutputFolder | None, Work | None]]:
    """Yield the output folder, if there is one, and the work store that the processes share."""
    with ExitStack() as stack:
        if workers.size > 1:  # The others wait while the main process runs a model by itself.
            stack.enter_context(register_module_forward_pre_hook(tick))
        if options.out:
            place = output_folder(
                options.out, "audit", RECORDS, overwrite=options.overwrite, workers=workers
            )
            output = stack.enter_context(place)
            yield output, output.work
            return
        work = stack.enter_context(cached_work(options)) if workers.is_main else None
        folder = workers.from_main(lambda: os.fsencode(work.folder if work else ""))
        if not folder and workers.size > 1:
            raise ValueError("The processes cannot share your cache folder. Give them an --out.")
        yield None, Work(Path(os.fsdecode(folder)), workers) if folder else None


def _claim(output: OutputFolder, models: list[AuditedModel], baseline: Baseline | None) -> None:
    """Refuse, before any attack, an output folder in which a user's file would be overwritten."""
    old, new = earlier_audit(output), audit_names()
    if len(models) > 1:
        new = [name for folder in folder_names(models) for name in audit_names(folder)]
        new.append(COMPARISON_RECORD.file)
    replaced = {(output.path / name).parent.resolve() for name in [*old, *new]}
    if baseline and baseline.folder.resolve() in replaced:
        raise ValueError("--out would replace the --baseline. Give it another folder.")
    output.claim([*old, *new])


def _introduce(models: list[AuditedModel]) -> None:
    for audited in models:
        name = [audited.opened.source.name] if len(models) > 1 else []
        show("\n".join([*name, *audited.notes, ""]))


def _budgets(options: AuditCommand, data: DataSplits, baseline: Baseline | None) -> list[float]:
    if options.eps:
        return list(options.eps)
    if baseline:
        return list(baseline.reports)
    return [data.usual_eps] if NORMS[options.norm].has_usual_eps else []


def _plan(
    options: AuditCommand, audited: AuditedModel, baseline: Baseline | None, work: Work | None
) -> Audit:
    """Make the remaining checks, and return the model's planned audit."""
    opened = audited.opened
    budgets = _budgets(options, opened.data, baseline)
    target = None if options.target_class is None else audited.label_of(options.target_class)
    if baseline:
        baseline.check(audited, budgets, target)
    surrogate, identity = opened.surrogate(options.surrogate) if options.surrogate else (None, [])
    if options.attacks:
        AutoAttack().check(opened.outputs)
    return Audit(
        budgets,
        options.norm,
        options.batch_size,
        options.seed,
        options.effort,
        targets=target,
        surrogate=surrogate,
        finds_distances=not options.eps or bool(baseline and baseline.saved.distances),
        work=work and work.under(opened.identity, identity, placement(opened.model)[0].type),
    )


def _findings(
    audited: AuditedModel, plan: Audit, options: AuditCommand, workers: Workers
) -> Findings:
    """Audit one model in all the processes. Only the main process gets any reports."""
    plan.share(audited.opened.model, audited.images, workers)
    budgets = [eps for eps in plan.budgets if eps and options.attacks]
    theirs = {eps: _survivors_of_autoattack(audited, plan, eps, workers) for eps in budgets}
    if not workers.is_main:
        return Findings([])
    reports = []
    for report in audited.findings(plan).every_report:
        if isinstance(report, AuditReport) and report.eps in theirs:
            report = replace(report, survived_autoattack=report.correct & theirs[report.eps])
        reports.append(report)
    return Findings(reports)


def _survivors_of_autoattack(
    audited: AuditedModel, plan: Audit, eps: float, workers: Workers
) -> torch.Tensor:
    """Return which images are still classified correctly after AutoAttack."""
    model, images, size = audited.opened.model, audited.images, plan.chunk_size
    assert size is not None

    def attack(start: int) -> bytes:
        x, y = images[start : start + size].tensors()
        examples = perturb(AutoAttack(), model, x, y, Threat(plan.measure, eps), seed=plan.seed)
        return bytes(correct(Guarded(model), Split.whole(ImagesInMemory(examples), y)).tolist())

    tasks = [partial(attack, start) for start in range(0, len(images), size)]
    return torch.tensor(list(b"".join(workers.gather(tasks, "AutoAttack"))), dtype=torch.bool)


def _results(
    options: AuditCommand, models: list[AuditedModel], found: list[Findings]
) -> tuple[str, dict[str, Content]]:
    """Return the text to print, and the files to write if there is an --out."""
    if len(models) == 1:
        return str(found[0]), found[0].files() if options.out else {}
    comparison = compared(models, found, options)
    texts = [f"{name}\n{findings}" for name, findings in zip(comparison.models, found, strict=True)]
    files: dict[str, Content] = {}
    if options.out:
        files[COMPARISON_RECORD.file] = COMPARISON_RECORD.encoded(comparison)
        for index, folder in enumerate(comparison.folders):
            files |= found[index].files(folder, beside_the_others(comparison.models, found, index))
    return "\n\n".join([*texts, comparison_text(comparison)]), files


def _saved(output: OutputFolder, files: dict[str, Content], results: str) -> str:
    """Write the files and say so. If that fails, the `results` are still printed."""
    try:
        kept = replace_audit(output, files)
    except (OSError, ValueError) as error:
        reason = f"error: cannot write to {output.path}: {error}"
        raise Failure(results, reason, 2) from error
    written = f"Wrote audit.json, audit.html, images.csv and the examples to {output.path}"
    if COMPARISON_RECORD.file in files:
        written = f"Wrote {COMPARISON_RECORD.file} and each model's audit to {output.path}"
    return f"{written}\nThe audit that was there is now in {kept}" if kept else written
