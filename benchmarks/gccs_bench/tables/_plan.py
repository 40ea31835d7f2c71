"""An experiment made concrete: its data, rows and attacks, checked before any training."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import nn

from gccs_adapters.attacks import Attack, Threat, perturb
from gccs_adapters.guard import under_attack
from gccs_plugin import __version__
from gccs_plugin.arguments.checks import check_choice
from gccs_plugin.threat_models.norms import NORMS, Norm
from gccs_plugin.torch_guards.gradients import gradient_failure

from ..data import Split, attacked_sample, outputs, sample_warnings
from ..defenses import ALL, BASELINE, SLIDES, Defense, UserCode
from ..experiment import Experiment, Settings, TuningPlan, check_own_options
from ..measures import check_budgets
from ..models import names_factory
from ..storage import public_command
from ..training import Trainer, build_trainer, configured_rows
from ..workers import Workers, can_fork
from ._attacks import DEFAULT_ATTACKS, OwnAttack, build_attack
from ._given import GivenRow, given_rows, row_name
from ._probes import Prober
from ._records import Column, DataRecord, Protocol, Results
from .tuning import needs_tuning, usual_repeats

_GROUPS = {"slides": SLIDES, "all": ALL, "none": ()}
_REHEARSAL_IMAGES = 2
# Up to this size, Python's overhead dominates, so several processes beat several threads.
_SMALL_WEIGHTS, _SMALL_IMAGE, _MOST_THREADS_A_RUN = 1_000_000, 3 * 32 * 32, 4


@dataclass(frozen=True)
class TablePlan:
    """The data, rows and attacks of a table, built from its options."""

    experiment: Experiment  # These are the options as the user gave them.
    settings: Settings  # These have the defaults filled in.
    trainer: Trainer
    attacks: tuple[Attack, ...]
    defenses: list[Defense]
    baseline: Defense  # Fine-tuned rows start from this one.
    given: list[GivenRow]
    gain_over: str
    code: UserCode
    model_source: str | None  # The fingerprint of the table's network, if that is a user's code.
    attack_sources: dict[str, str]  # The fingerprints of the user's attacks.

    @classmethod
    def of(cls, experiment: Experiment, workers: Workers) -> "TablePlan":
        experiment = experiment.with_preset()
        written = _expanded(experiment.defenses)
        baseline, *rows = configured_rows([BASELINE, *written], experiment)
        defenses = list({row.name: row for row in rows}.values())
        named = DEFAULT_ATTACKS if experiment.attacks is None else experiment.attacks
        known = [BASELINE, *written, *(row.name for row in rows), *named]
        known += [*experiment.checkpoint, *map(row_name, experiment.checkpoint)]
        check_own_options(experiment, known + _expanded(experiment.listed_in_config))
        flags, typed = vars(experiment), experiment.overriding
        attacks = [
            build_attack(name, experiment.options.get(name, {}), flags, typed) for name in named
        ]
        if experiment.attacks is None:
            attacks = [
                attack
                for attack in attacks
                if attack.norms is None or experiment.norm in attack.norms
            ]
        if not defenses and not experiment.checkpoint:
            raise ValueError("The table has no rows. Pass --defenses or --checkpoint.")
        gain_over = BASELINE
        if experiment.gain_over:
            gain_over = Defense.parse(experiment.gain_over).name
            check_choice("row for --gain-over", gain_over, [row.name for row in defenses])
        if experiment.tune_only and not any(map(needs_tuning, defenses)):
            raise ValueError("--tune-only found no row with anything to tune.")

        # All of the user's code is read before any of it runs, which could change its state.
        own_attacks = [attack for attack in attacks if isinstance(attack, OwnAttack)]
        factories = filter(names_factory, [experiment.model, *experiment.checkpoint])
        in_rows = (reference for row in (baseline, *defenses) for reference in row.user_code)
        code = UserCode([*in_rows, *factories, *(attack.name for attack in own_attacks)])

        trainer = build_trainer(experiment)
        prober = Prober(code, trainer, workers)
        baseline = prober.identified(trainer.with_start_weights(baseline))
        defenses = [trainer.with_start_weights(row).started_from(baseline) for row in defenses]
        return cls(
            experiment,
            _settings(experiment, trainer),
            trainer,
            tuple(attacks),
            [prober.identified(row, baseline) for row in defenses],
            baseline,
            given_rows(experiment, prober),
            gain_over,
            code,
            prober.shared_network(),
            {attack.name: prober.attack(attack.name, attack.options) for attack in own_attacks},
        )

    @property
    def threat(self) -> Threat:
        return Threat(NORMS[self.settings.norm](), self.settings.eps[0])

    def threat_for(self, attack: Attack) -> Threat:
        return attack.threat(self.threat, math.prod(self.trainer.data.shape))

    @property
    def test_split(self) -> Split:
        """The test images, in an order that puts the attacked ones first."""
        settings = self.settings
        return attacked_sample(self.trainer.data.test, settings.test_images, settings.sample)

    @cached_property
    def protocol(self) -> Protocol:
        trainer, data = self.trainer, self.trainer.data
        images, held_out = len(trainer.splits()[0]), len(data.validation or ()) or None
        stock = {attack.name: attack.settings(self.threat_for(attack)) for attack in self.attacks}
        for name, source in self.attack_sources.items():
            stock[name]["source"] = source
        return Protocol(
            data.name,
            DataRecord(data.fingerprint, data.shape, data.class_names, images, held_out),
            self.settings,
            stock,
            self.model_source,
            self.settings.effort,
            trainer.start_weights,
        )

    def forks(self, runs: int) -> int:
        """Return how many processes should share this many runs, or 0 to run them in this one.

        The answer depends on the command alone, since the number of threads changes the rounding,
        and a resumed run must round as it did before.
        """
        threads = torch.get_num_threads()
        is_worthwhile = min(threads, runs) > 1 and threads <= _MOST_THREADS_A_RUN * runs
        return threads if is_worthwhile and self._is_small and can_fork() else 0

    def check(self) -> None:
        """Refuse whatever would fail later, so that no training is wasted."""
        trainer, data = self.trainer, self.trainer.data
        for attack in self.attacks:
            attack.check(len(data.class_names))
        for row in self.defenses:
            trainer.loss(row, data.train)
        images = data.train.sample(_REHEARSAL_IMAGES)
        for row, model in self._untrained:
            self._rehearse(row.name, model, images)
        for given in self.given:
            self._rehearse(given.name, given.model, given.prepared(images))

    def _rehearse(self, name: str, model: nn.Module, images: Split) -> None:
        """Try the attacks on a few images, so that a fault shows before any training."""
        x, y = images.tensors()[0], outputs(model, images).argmax(dim=1)
        needy = [attack.name for attack in self.attacks if attack.needs_gradient]
        with under_attack(model, seed=0) as guarded:
            if needy and (cause := gradient_failure(guarded, x.to(self.trainer.device))):
                raise ValueError(
                    f"{name} has no gradient with respect to the images ({cause}), so {needy[0]} "
                    "cannot run. Give that step a straight-through gradient, as in "
                    "x + (step(x.detach()) - x).detach(), or pass --attacks= to leave only the "
                    "audit, which needs none."
                )
        for attack in self.attacks:
            if attack.needs_rehearsal:
                perturb(attack, model, x, y, self.threat_for(attack))

    def empty_results(self, command: str) -> Results:
        data, settings = self.trainer.data, self.settings
        sampling = sample_warnings(data.test, settings.attack_images, settings.sample)
        return Results(
            self.protocol,
            commands=[public_command(command)],
            columns=[Column.of(attack, self.threat_for(attack)) for attack in self.attacks],
            tuning={},
            runs=[],
            labels=self.test_split.labels.tolist(),
            data_warnings=[*data.warnings, *sampling],
            gain_over=self.gain_over,
            version=__version__,
            has_built_in_data=data.is_built_in(data.name),
        )

    @cached_property
    def _untrained(self) -> list[tuple[Defense, nn.Module]]:
        """One untrained model for each distinct network, with the first row that uses it."""
        first = {row.network: row for row in reversed(self.defenses)}
        return [(row, self.trainer.untrained(row, 0)) for row in first.values()]

    @property
    def _is_small(self) -> bool:
        if self.given or self.experiment.compile:
            return False
        weights = max(sum(map(torch.numel, model.parameters())) for _, model in self._untrained)
        return weights <= _SMALL_WEIGHTS and math.prod(self.trainer.data.shape) <= _SMALL_IMAGE


def _expanded(names: tuple[str, ...]) -> list[str]:
    return [name for text in names for name in _GROUPS.get(text, (text,))]


def _check_curve_budgets(budgets: tuple[float, ...], norm: Norm, trainer: Trainer) -> None:
    check_budgets(budgets, norm, "--curve-eps")
    if not 0 < max(budgets) <= (most := norm.diameter(math.prod(trainer.data.shape))):
        raise ValueError(f"--curve-eps needs a budget above zero, and none above {most:g}.")


def _settings(experiment: Experiment, trainer: Trainer) -> Settings:
    if experiment.tuning == "never":
        experiment = experiment.but(**vars(TuningPlan(tuning="never")))
    elif trainer.data.validation is None:
        repeats = usual_repeats(experiment, len(trainer.drawn(0)))
        experiment = experiment.with_defaults(trial_repeats=repeats)
    if experiment.curve_eps:
        _check_curve_budgets(experiment.curve_eps, NORMS[experiment.norm](), trainer)
        experiment = experiment.but(curve_eps=tuple(sorted(experiment.curve_eps)))
    available = len(trainer.data.test)
    tested = min(experiment.test_images or available, available)
    attacked = min(experiment.attack_images, tested)
    return Settings.of(experiment).but(
        **vars(trainer.setup),
        test_images=tested,
        attack_images=attacked,
        jsma_images=min(experiment.jsma_images, attacked),
        curve_images=min(experiment.curve_images, attacked),
    )
