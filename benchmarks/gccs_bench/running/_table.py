"""An experiment made concrete: its data, rows and attacks, checked before any training."""

from dataclasses import dataclass, replace

from torch import nn

from gccs_plugin.arguments.checks import check_choice

from ..attacks import DEFAULT_ATTACKS, build_attack
from ..defenses import ALL, BASELINE, SLIDES, Defense
from ..experiment import Experiment, Settings, TuningPlan, check_own_options
from ..preparation import build_trainer, configured_rows, with_defaults, with_preset
from ..progress import note
from ..public_paths import public_command
from ..results import DataRecord, Protocol, Results
from ..training import Trainer
from ..user_code import source_digest
from ..user_models import ModelOptions
from ._evaluation import AttackPlan
from ._given import GivenFile, GivenModel
from ._search import needs_tuning
from ._trials import usual_repeats

_GROUPS = {"slides": SLIDES, "all": ALL, "none": ()}


@dataclass(frozen=True)
class Table:
    experiment: Experiment  # As it was given. The plan's settings have the defaults filled in.
    trainer: Trainer
    plan: AttackPlan
    defenses: list[Defense]
    baseline: Defense  # What fine-tuned rows start from.
    checkpoints: list[GivenFile]
    gain_over: str

    @classmethod
    def of(cls, experiment: Experiment) -> "Table":
        experiment = with_preset(experiment)
        written = _expanded(experiment.defenses)
        baseline, *rows = configured_rows([BASELINE, *written], experiment)
        defenses = list({row.name: row for row in rows}.values())
        named = DEFAULT_ATTACKS if experiment.attacks is None else experiment.attacks
        known = [BASELINE, *written, *(row.name for row in rows), *named]
        check_own_options(experiment, known + _expanded(experiment.listed_in_config))
        flags, typed = vars(experiment), experiment.overriding
        attacks = [
            build_attack(one, experiment.options.get(one, {}), flags, typed) for one in named
        ]
        if experiment.attacks is None:
            attacks = [one for one in attacks if one.norms is None or experiment.norm in one.norms]
        if not defenses and not experiment.checkpoint:
            raise ValueError("The table has no rows. Pass --defenses or --checkpoint.")
        gain_over = BASELINE
        if experiment.gain_over:
            gain_over = Defense.parse(experiment.gain_over).name
            check_choice("row for --gain-over", gain_over, [row.name for row in defenses])
        if experiment.tune_only and not any(map(needs_tuning, defenses)):
            raise ValueError("--tune-only found no row with anything to tune.")

        trainer = build_trainer(experiment)
        plan = AttackPlan(tuple(attacks), _settings(experiment, trainer))
        given = ModelOptions.of(experiment, trainer.setup.model)
        checkpoints = [GivenFile(path, given) for path in dict.fromkeys(experiment.checkpoint)]
        return cls(experiment, trainer, plan, defenses, baseline, checkpoints, gain_over)

    def with_settings(self, settings: Settings) -> "Table":
        return replace(self, plan=replace(self.plan, settings=settings))

    def with_trainer(self, trainer: Trainer) -> "Table":
        return replace(self, trainer=trainer).with_settings(_settings(self.experiment, trainer))

    def protocol(self) -> Protocol:
        data, model = self.trainer.data, self.trainer.setup.model
        images, held = len(self.trainer.splits()[0]), data.validation and len(data.validation)
        return Protocol(
            data.name,
            DataRecord(data.fingerprint, data.shape, data.class_names, images, held or None),
            self.plan.settings,
            self.plan.stock(data),
            source_digest(model) if ":" in model else None,
        )

    def trained_rows(self) -> list[Defense]:
        needs_baseline = any(row.fine_tuned for row in self.defenses)
        return list(
            dict.fromkeys([self.baseline, *self.defenses] if needs_baseline else self.defenses)
        )

    def before_measuring(self, command: str) -> Results:
        """It also refuses whatever would fail later, so that no training is wasted."""
        trainer, protocol, rows = self.trainer, self.protocol(), self.trained_rows()
        models: list[nn.Module] = [trainer.untrained(row, 0) for row in self.defenses[:1]]
        for row in self.defenses:
            trainer.loss(row, trainer.data.train)
        for given in (GivenModel(file, trainer) for file in self.checkpoints):
            models = models or [given.model]
            for text in given.notes:
                note(f"{given.file.name}: {text}")
        self.plan.rehearse(models[0], trainer.data)
        return Results(
            protocol,
            commands=[public_command(command)],
            columns=self.plan.columns(trainer.data),
            tuning={},
            runs=[],
            row_options={row.name: dict(row.options) for row in rows},
            labels=self.plan.test_split(trainer.data).labels.tolist(),
            data_warnings=list(trainer.data.warnings),
            gain_over=self.gain_over,
            loss_values={row.name: row.loss_value for row in rows if row.loss_value is not None},
        )


def _expanded(names: tuple[str, ...]) -> list[str]:
    return [name for text in names for name in _GROUPS.get(text, (text,))]


def _settings(experiment: Experiment, trainer: Trainer) -> Settings:
    if experiment.tuning == "never":
        experiment = experiment.but(**vars(TuningPlan(tuning="never")))
    elif trainer.data.validation is None:
        repeats = usual_repeats(experiment, len(trainer.drawn(0)))
        experiment = with_defaults(experiment, trial_repeats=repeats)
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
