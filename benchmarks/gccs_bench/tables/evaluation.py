"""Attacking one trained model, and describing its outputs."""

import base64
import io
import math
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor, nn

from gccs_adapters.attacks.base import Attack, perturb
from gccs_adapters.checks import Threat
from gccs_adapters.memory import BatchSize
from gccs_plugin import Simplex
from gccs_plugin.adversarial.ascent import competing_outputs
from gccs_plugin.adversarial.norms import Norm

from ..auditing.audit import Audit
from ..auditing.images import Chunks
from ..auditing.reports import AuditReport
from ..auditing.warnings import TABLE_ADVICE
from ..data.dataset import ImagesInMemory, Split
from ..data.feed import correct, correct_outputs, outputs
from ..measures import WarningRecord, first_of_each_kind
from ..rendering.progress import track
from ..storage.work import Work
from ..training.history import collapse
from .plan import TablePlan
from .records import (
    CLEAN,
    WORST_CASE,
    Attacked,
    Column,
    Curves,
    GaussianFit,
    Outcomes,
    OutputSummary,
    Run,
    Samples,
)

# These size the report's histograms and sample images. Larger values enlarge results.json.
_BINS, _CLASSES_DRAWN, _SAMPLES, _SAMPLE_SIDE = 40, 10, 8, 48


def describe_outputs(z: Tensor, y: Tensor, simplex: Simplex | None) -> OutputSummary:
    """Summarise a model's outputs by their histograms and the separability of the classes.

    With a `simplex`, it also measures how far they are from their target Gaussians.
    """
    z = z.double()
    groups = {int(label): z[y == label] for label in y.unique()}
    # Adding one number to all of an image's outputs changes no decision, so leave that out.
    level = [rows - rows.mean(dim=1, keepdim=True) for rows in groups.values()]
    within = sum(float((rows - rows.mean(dim=0)).square().sum()) for rows in level)
    total = float((torch.cat(level) - torch.cat(level).mean(dim=0)).square().sum())
    separability = round((total - within) / within, 3) if within else None

    own = z.gather(1, y[:, None]).squeeze(1)
    competitor = competing_outputs(z, y).amax(dim=1)
    low, high = (round(float(bound), 3) for bound in torch.cat([own, competitor]).aminmax())
    high = max(high, low + 1e-3)
    histograms = {
        name: {
            str(label): values[y == label].clamp(low, high).histc(_BINS, low, high).int().tolist()
            for label in list(groups)[:_CLASSES_DRAWN]
        }
        for name, values in (("own", own), ("rival", competitor))
    }
    fits = _gaussian_fits(groups, simplex) if simplex else []
    gaussian = GaussianFit(*torch.tensor(fits).mean(dim=0).tolist()) if fits else None
    return OutputSummary(separability, (low, high), histograms, gaussian)


def _gaussian_fits(groups: dict[int, Tensor], simplex: Simplex) -> list[list[float]]:
    """Return each class's mean offset and spread, in target deviations, and its kurtosis."""
    fits = []
    for label, rows in groups.items():
        centred = rows - rows.mean(dim=0)
        variances = centred.square().mean(dim=0)
        if len(rows) >= 4 and (variances > 0).all():
            offset = (rows.mean(dim=0) - simplex.centres(torch.tensor(label))).norm()
            spread = variances.mean().sqrt()
            kurtosis = (centred**4 / variances**2).mean()
            fit = offset / simplex.target_std, spread / simplex.target_std, kurtosis
            fits.append([float(value) for value in fit])
    return fits


def samples(model: nn.Module, x: Tensor, adversarial: Tensor, y: Tensor) -> Samples:
    """Return the first few clean and adversarial images, with the model's predictions."""
    shown = Split.whole(ImagesInMemory(adversarial), y)[:_SAMPLES]
    predictions = outputs(model, shown).argmax(dim=1)
    return Samples(_strip(x), _strip(adversarial), shown.labels.tolist(), predictions.tolist())


def _strip(images: Tensor) -> str:
    """Return the first few images side by side, as a PNG in base64."""
    # It takes a second to import, and `gccs report` does not need it.
    from torchvision.transforms.functional import resize, to_pil_image

    shown = images[:_SAMPLES]
    if max(shown.shape[2:]) > _SAMPLE_SIDE:
        shown = resize(shown, [_SAMPLE_SIDE, _SAMPLE_SIDE])
    file = io.BytesIO()
    to_pil_image((torch.cat(list(shown), dim=2) * 255).round().byte()).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


# An attack gets this many images at once, or this many values if the images are tiny.
_BATCH, _TINY_BATCH_VALUES = 128, 2**15


@dataclass
class Evaluation:
    """Measures one model's clean accuracy, its accuracy under each attack, and its curves."""

    model: nn.Module
    test: Split
    plan: TablePlan
    seed: int
    work: Work

    def __post_init__(self) -> None:
        self.protocol, self.settings = self.plan.protocol, self.plan.protocol.settings
        self.x, self.y = self.test[: self.settings.attack_images].tensors()
        most = max(_BATCH, _TINY_BATCH_VALUES // self.x[0].numel())
        self.batch_size = BatchSize.for_images(self.x.shape[1:], most).size
        self.side_audit = {"batch_size": self.batch_size, "tries_stock_pgd": False}
        self.counted = [attack for attack in self.plan.attacks if not attack.has_own_budget]

    def completed(self, run: Run, simplex: Simplex | None) -> Run:
        """Return the run with all its figures. A model that has collapsed is not attacked."""
        run = run.unattacked()
        z = outputs(self.model, self.test)
        outcomes = {CLEAN: Outcomes.of(correct_outputs(z, self.test.labels))}
        if collapsed := collapse(z, self.test.labels, diverged=run.diverged):
            return replace(run, outcomes=outcomes, collapsed=collapsed)
        for attack in track(self.plan.attacks, "Attacks"):
            outcomes[attack.name] = self._outcomes(attack, self.protocol.threat_for(attack))
        summary = describe_outputs(z, self.test.labels, simplex)
        run = replace(run, outcomes=outcomes, outputs=summary)
        run = self.work.under("audit").once(Run, partial(self._with_audit, run))
        if not self.settings.curve_images:
            return run
        curves = self.work.under("curves").once(Curves, partial(self._curves, run))
        return replace(run, curves=curves)

    def discard_examples(self) -> None:
        """Delete the adversarial examples that were stored so that the run could resume."""
        for attack, eps in product(self.counted, self.settings.eps):
            self.work.under("examples", attack.name, eps).discard()

    def _perturbed(self, attack: Attack, threat: Threat, count: int) -> Tensor:
        x, y = self.x[:count], self.y[:count]
        size = min(_BATCH, self.batch_size) if attack.needs_rehearsal else self.batch_size
        return perturb(attack, self.model, x, y, threat, seed=self.seed, batch_size=size)

    def _right(self, images: Tensor) -> Tensor:
        return correct(self.model, Split.whole(ImagesInMemory(images), self.y[: len(images)]))

    def _survived(self, adversarial: Tensor) -> Tensor:
        """Tell which images are classified correctly both before and after an attack."""
        return self._right(self.x[: len(adversarial)]) & self._right(adversarial)

    def _examples(self, attack: Attack, threat: Threat) -> Tensor:
        """Return an attack's adversarial examples, from the work store if it has them."""
        work = self.work.under("examples", attack.name, threat.eps)
        if (stored := work.tensors()) is None:
            stored = {"images": self._perturbed(attack, threat, len(self.x))}
            work.write(stored)
        return stored["images"].contiguous()

    def _outcomes(self, attack: Attack, threat: Threat) -> Outcomes:
        def run() -> Outcomes:
            if attack.has_own_budget:
                examples = self._perturbed(attack, threat, self.settings.jsma_images)
            else:
                examples = self._examples(attack, threat)
            return Outcomes.of(self._survived(examples))

        return self.work.under(attack.name, threat.eps).once(Outcomes, run)

    def _audited(
        self, budgets: list[float], norm: Norm, rows: Tensor | slice, **options: Any
    ) -> list[AuditReport]:
        plan = Audit(
            budgets,
            norm.name,
            seed=self.seed,
            effort=self.settings.effort,
            advice=TABLE_ADVICE,
            **options,
        )
        return plan.run(self.model, Chunks(self.x[rows], self.y[rows])).reports

    def _with_audit(self, run: Run) -> Run:
        """Add the robust accuracy at each eps, over the table's attacks and the audit's."""
        norm = self.protocol.threat.norm
        outcomes: dict[float, dict[str, Outcomes]] = {eps: {} for eps in self.settings.eps}
        examples: dict[float, dict[str, Tensor]] = {eps: {} for eps in self.settings.eps}
        for eps, attack in product(self.settings.eps, self.counted):
            outcomes[eps][attack.name] = self._outcomes(attack, Threat(norm, eps))
            examples[eps][attack.name] = self._examples(attack, Threat(norm, eps))
        reports = self._audited(list(examples), norm, slice(None), examples=examples)
        by_eps = []
        for report in reports:
            combined = outcomes[report.eps] | {WORST_CASE: Outcomes.of(report.survived)}
            by_eps.append(Attacked(report.eps, combined, report.by_attack, report.warnings))
        first, *others = by_eps
        run = replace(
            run,
            outcomes=run.outcomes | first.outcomes,
            warnings=first.warnings,
            by_attack=first.by_attack,
            at_other_eps=others,
        )
        for attack in self.plan.attacks:
            if attack.has_own_budget:
                run = self._with_worst_case_of(attack, run)
        added = [warning.kind for warning in run.warnings[len(first.warnings) :]]
        shown = samples(self.model, self.x, reports[0].adversarial, self.y)
        return replace(run, warned_at_own_budget=added, samples=shown)

    def _with_worst_case_of(self, attack: Attack, run: Run) -> Run:
        """Add the robust accuracy at the budget of an attack that has its own, such as JSMA."""
        threat, count = self.protocol.threat_for(attack), self.settings.jsma_images
        (report,) = self._audited([threat.eps], threat.norm, slice(count), **self.side_audit)
        survived = report.survived & run.outcomes[attack.name].as_mask()
        more = [
            WarningRecord(warning.kind, f"{warning.detail} (At {threat}.)")
            for warning in report.warnings
        ]
        outcomes = run.outcomes | {Column.of(attack, threat).worst_case: Outcomes.of(survived)}
        return replace(run, outcomes=outcomes, warnings=first_of_each_kind(run.warnings + more))

    def _curves(self, run: Run) -> Curves:
        """Return the accuracy at each budget under each attack, and the robust accuracy."""
        threat, count = self.protocol.threat, self.settings.curve_images
        budgets = sorted({*Attack.curve_budgets(threat, self.x[0].numel()), *self.settings.eps[1:]})
        if self.settings.curve_eps:
            budgets = sorted({0.0, *self.settings.curve_eps})
        # At the table's own budgets, its outcomes are the curve's too.
        known = {eps: run.at(eps).outcomes for eps in self.settings.eps}
        still_robust = self._worst_cases_at(budgets, known)
        curves: Curves = {}
        for attack in self.plan.attacks:
            if attack.has_curve and attack.has_own_budget:
                curves[attack.name] = self._curve_of_own_budget(attack)
            elif attack.has_curve:
                by_eps = {eps: found[attack.name].as_mask()[:count] for eps, found in known.items()}
                for eps in (eps for eps in budgets if eps not in known):
                    examples = self._perturbed(attack, replace(threat, eps=eps), count)
                    by_eps[eps] = self._survived(examples)
                survived = torch.stack([by_eps[eps] for eps in budgets])
                curves[attack.name] = _points(budgets, survived)
                still_robust &= survived
        return curves | {WORST_CASE: _points(budgets, still_robust.cumprod(dim=0))}

    def _worst_cases_at(
        self, budgets: list[float], known: dict[float, dict[str, Outcomes]]
    ) -> Tensor:
        """Return which images are robust at each budget, as a mask of budgets × images.

        Between two known budgets, only the images that are robust at the lower one and not at the
        higher one need an attack.
        """
        count, norm = self.settings.curve_images, self.protocol.threat.norm
        robust = {eps: outcomes[WORST_CASE].as_mask()[:count] for eps, outcomes in known.items()}
        robust |= {0.0: self._right(self.x[:count]), math.inf: torch.zeros(count, dtype=torch.bool)}
        for low, high in pairwise(sorted(robust)):
            between = [eps for eps in budgets if low < eps < high]
            is_open = robust[low] & ~robust[high]
            robust |= {eps: robust[low].clone() for eps in between}
            if between and is_open.any():
                rows = is_open.nonzero()[:, 0]
                for report in self._audited(between, norm, rows, **self.side_audit):
                    robust[report.eps][is_open] = report.survived
        return torch.stack([robust[eps] for eps in budgets])

    def _curve_of_own_budget(self, attack: Attack) -> list[tuple[float, float]]:
        threat, values = self.protocol.threat_for(attack), self.x[0].numel()
        points = []
        for eps in attack.curve_budgets(threat, values):
            outcomes = self._outcomes(attack, replace(threat, eps=eps))
            points.append((threat.norm.on_axis(eps, values), outcomes.accuracy))
        return points


def _points(budgets: list[float], outcomes: Tensor) -> list[tuple[float, float]]:
    return [(eps, int(row.sum()) / len(row)) for eps, row in zip(budgets, outcomes, strict=True)]
