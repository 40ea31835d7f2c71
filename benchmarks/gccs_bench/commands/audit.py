"""Find a model's worst-case accuracy, and warn if its robustness looks fake."""

import argparse
from dataclasses import replace
from pathlib import Path

import torch

from gccs_adapters.attacks import Threat, perturb
from gccs_adapters.guard import Guarded
from gccs_plugin.threat_models.norms import NORMS, Linf

from ..attacks import AutoAttack
from ..auditing import AuditReport, curve, prepare_folder, save_reports
from ..data import ImagesInMemory, Split, load_test_set
from ..training import correct
from ..user_models import ModelOptions, open_model
from ._audited import Audited
from ._failure import Failure
from ._numbers import count, number, numbers, seed
from ._options import (
    add_data_options,
    add_effort_option,
    add_user_model_options,
    budgets,
    check_budgets,
    chosen_device,
    user_model_options,
)


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "target",
        metavar="MODEL",
        help="a checkpoint, a file of weights, module:factory for a trained model, or a timm or "
        "Hugging Face name",
    )
    add("--model", help="the network of those weights: any name that `gccs table --model` takes")
    add("--eps", type=numbers, help="one budget, or several for a curve, such as 2/255,8/255")
    add("--norm", choices=list(NORMS), default=Linf.name)
    add_effort_option(add)
    add("--surrogate", help="a checkpoint or module:factory whose gradients are followed too")
    add("--attacks", choices=(AutoAttack.name,), help="also run reference AutoAttack")
    add("--attack-images", type=count, default=1000, help="test images (default: 1000)")
    add("--batch-size", type=count, default=128)
    add("--seed", type=seed, default=0)
    add_user_model_options(parser)
    add_data_options(parser, required=True)
    add = parser.add_argument_group("output").add_argument
    add("--out", type=Path, help="a folder for audit.json, the examples and a page that shows them")
    add("--min-robust", type=number, help="exit with 1 if a worst case is below this share")
    add("--fail-on-warning", action="store_true", help="exit with 1 if there is a warning")


def run(options: argparse.Namespace) -> str:
    options.config.check_tables(())
    norm = NORMS[options.norm]()
    check_budgets(options.eps, norm)
    if (options.min_robust or 0) > 1:
        raise ValueError(f"--min-robust is a share, as in 0.4; got {options.min_robust:g}.")
    model_options, device = user_model_options(options), chosen_device(options.device)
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
        prepare_folder(options.out)

    reports = curve(
        audited.model,
        audited.images.batches(options.batch_size),
        eps=budgets(options.eps, norm, data.name),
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
            save_reports(reports, options.out, audited.notes, audited.sources)
        except OSError as error:
            raise Failure(text, f"error: cannot write to {options.out}: {error}", 2) from error
        text += f"\n\nWrote audit.json, audit.html and the examples to {options.out}"
    if options.min_robust is not None and min(worst) < options.min_robust:
        reason = f"the worst case, {min(worst):.1%}, is below {options.min_robust:.1%}"
        raise Failure(text, f"failed: {reason}.", 1)
    kinds = dict.fromkeys(_kind(warning) for report in reports for warning in report.warnings)
    if options.fail_on_warning and kinds:
        raise Failure(text, f"failed: it drew warnings ({', '.join(kinds)}).", 1)
    return text


def _kind(warning: str) -> str:
    return warning.partition(":")[0]


def _share(outcomes: torch.Tensor) -> float:
    return int(outcomes.sum()) / len(outcomes)


def _with_data_facts(report: AuditReport, audited: Audited) -> AuditReport:
    by_kind = {_kind(warning): warning for warning in (*report.warnings, *audited.warnings)}
    return replace(report, warnings=list(by_kind.values()), class_names=audited.class_names)


def _survivors_of_autoattack(audited: Audited, report: AuditReport, seed: int) -> torch.Tensor:
    x, y = audited.images.tensors()
    threat = Threat(NORMS[report.norm](), report.eps)
    examples = perturb(AutoAttack(), audited.model, x, y, threat, seed=seed)
    return report.correct & correct(
        Guarded(audited.model), Split.whole(ImagesInMemory(examples), y)
    )
