"""Building a table's data, defenses and attacks from its options, and checking them first."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import nn

from gccs_adapters.attacks.base import Attack, perturb
from gccs_adapters.gradients import gradient_failure
from gccs_adapters.guard import Guarded, SelectedOutputs, under_attack
from gccs_adapters.options import checked_options
from gccs_plugin import __version__
from gccs_plugin._support.checks import check_choice
from gccs_plugin.adversarial.norms import NORMS, Norm

from ..auditing.from_files import AuditedModel
from ..data.dataset import Split, attacked_sample, sample_warnings
from ..data.feed import outputs
from ..data.image_record import unrecognisable
from ..data.unseen import changed_since, shared_images
from ..defenses.defense import ALL, BASELINE, FINE_TUNED, SLIDES, Defense, built_in_parts
from ..defenses.fingerprints import UserCode
from ..defenses.unused_options import Need, needs_of_data, needs_of_defenses, refuse_unmet_needs
from ..measures import check_budgets
from ..models.checkpoints import copied_checkpoint, plain_checkpoint
from ..models.files import ModelOptions
from ..models.opening import open_model
from ..models.sources import names_factory
from ..options.commands import Attacks, Experiment
from ..options.parsing import check_own_options, flag_name
from ..options.sections import Settings, Training, TuningPlan
from ..rendering.progress import note
from ..storage.records import digest, public_command
from ..training.trainer import Trainer, build_trainer, configured_defenses
from ..workers import Workers, can_fork
from .attacks import DEFAULT_ATTACKS, OwnAttack, build_attack
from .probes import Prober
from .records import Column, DataRecord, Results, Run, TableProtocol, checkpoint_name
from .tuning import needs_tuning, usual_repeats

_ASSUMPTION = "The data has no test split, so the held-out fifth was taken as unseen by this model."


@dataclass(frozen=True)
class GivenRow:
    """A user's model as a row of the table.

    `model` gives the outputs for the table's classes first, in the table's order, and then any
    others.
    """

    name: str
    audited: AuditedModel
    model: nn.Module
    own_title: str | None = None
    fingerprint: str | None = None  # It has one if a user's code builds it.

    @classmethod
    def of(cls, target: str, options: ModelOptions, trainer: Trainer) -> "GivenRow":
        """Open a user's model, and refuse it if it was trained on the table's test images."""
        data = trainer.data
        opened = open_model(target, options, data, trainer.device, is_alone=False)
        origin, mapping, model = opened.source.origin, opened.mapping, opened.model
        # All rows share the test images, so none can be left out for this one.
        record = opened.source.trained_on
        if record and record.is_blind_to(data):
            raise ValueError(
                f"{unrecognisable(target, data)} Give the data a test split that it has not seen."
            )
        if record and (count := shared_images(record.has_seen(data.test, data))):
            raise ValueError(
                f"{target} was trained on {count:,} of the {len(data.test):,} test images in "
                f"{data.name}. Give the data a test split that it has not seen, or use gccs "
                "audit, which leaves those images out."
            )
        warnings = []
        if origin and origin.trained_on is None and origin.dataset == data.name:
            warnings = changed_since(Path(target).expanduser(), data)
        order = list(dict.fromkeys([*mapping.labels, *range(opened.outputs)]))
        if order != sorted(order):
            model = SelectedOutputs(model, order)
        elif origin is None:
            model = Guarded(model)
        notes = [_ASSUMPTION] if opened.assumption else []
        audited = AuditedModel.of(opened, data.test, notes, warnings).with_checked_input()
        return cls(row_name(target), audited, model)

    def identified(self, prober: Prober) -> "GivenRow":
        """Return the row with a fingerprint, if a user's code builds its model."""
        opened = self.audited.opened
        names = [opened.target, opened.options.network]
        fingerprint = prober.model(names, lambda: opened.source.network, self.audited.images)
        return replace(self, fingerprint=fingerprint)

    @property
    def title(self) -> str:
        is_file = Path(self.audited.opened.target).expanduser().is_file()
        return self.own_title or (Path(self.name).stem if is_file else self.name)

    def prepared(self, images: Split) -> Split:
        """Return the images at the size and with the channels that this model takes."""
        return self.audited.opened.reading.of(images, self.audited.opened.data.name)

    def run(self, seed: int) -> Run:
        """Return the row's record as it is before any attack."""
        opened, caveats = self.audited.opened, list(map(str, self.audited.warnings))
        if (shape := self.audited.images.shape) != opened.data.shape:
            caveats.append(f"it takes images of {shape}, where the table's are {opened.data.shape}")
        return Run(
            self.name,
            seed,
            "+".join(filter(None, [digest(opened.identity), self.fingerprint])),
            self.title,
            checkpoint=self.checkpoint_name if self._can_be_saved else None,
            caveat=" ".join(caveats).rstrip(".") or None,
            given_input=self.audited.notes,
        )

    @property
    def checkpoint_name(self) -> str:
        return checkpoint_name(f"given-{self.name.removesuffix('.safetensors')}")

    def files(self) -> dict[str, bytes]:
        """Return its checkpoint, if a checkpoint can describe the whole model that was attacked."""
        opened = self.audited.opened
        if not self._can_be_saved:
            return {}
        if opened.source.built_as is None:
            return {self.checkpoint_name: copied_checkpoint(Path(opened.target).expanduser())}
        by_output = sorted(zip(opened.mapping.indices, opened.data.class_names, strict=True))
        content = plain_checkpoint(
            opened.source.network,
            opened.steps,
            opened.source.built_as[0],
            self.audited.images.shape,
            [name for _, name in by_output],
        )
        return {self.checkpoint_name: content}

    @property
    def _can_be_saved(self) -> bool:
        opened = self.audited.opened
        has_all_classes = opened.mapping.outputs == len(opened.data.class_names)
        if opened.source.origin:
            return has_all_classes and opened.options.classes is None
        is_plain = opened.source.built_as is not None and opened.reading.resizing.function is None
        return has_all_classes and is_plain


def row_name(target: str) -> str:
    """Return the name of a user's model in the table: its file's name, or else `target`."""
    return Path(target).name if Path(target).expanduser().exists() else target


def given_rows(experiment: Experiment, prober: Prober) -> list[GivenRow]:
    """Open each model of `--checkpoint` as a row of the table."""
    options = ModelOptions.of(experiment)
    rows = []
    for target in dict.fromkeys(experiment.checkpoint):
        own = experiment.options.get(target, experiment.options.get(row_name(target), {}))
        title = checked_options(target, own, {"title": str}).get("title")
        row = replace(GivenRow.of(target, options, prober.trainer), own_title=title)
        rows.append(row.identified(prober))
    names = [row.name for row in rows]
    for row in rows:
        if names.count(row.name) > 1:
            raise ValueError(f"Two files share the name {row.name}. Rename one.")
        for text in row.audited.notes:
            note(f"{row.name}: {text}")
    return rows


_GROUPS = {"slides": SLIDES, "all": ALL, "none": ()}
_REHEARSAL_IMAGES = 2
# Up to this size, Python's overhead dominates, so several processes beat several threads.
_SMALL_WEIGHTS, _SMALL_IMAGE, _MOST_THREADS_A_RUN = 1_000_000, 3 * 32 * 32, 4


@dataclass(frozen=True)
class TablePlan:
    """The data, rows and attacks of a table, built from its options."""

    experiment: Experiment  # These are the options as the user gave them.
    trainer: Trainer
    attacks: tuple[Attack, ...]
    defenses: list[Defense]
    baseline: Defense  # Fine-tuned defenses start from this one.
    given: list[GivenRow]
    gain_over: str
    code: UserCode
    protocol: TableProtocol  # Its settings have the defaults filled in.

    @classmethod
    def of(cls, experiment: Experiment, workers: Workers) -> "TablePlan":
        """Build the plan: read the data, and resolve each defense, attack and given model."""
        experiment = experiment.with_preset()
        written = _expanded(experiment.defenses)
        baseline, *rows = configured_defenses([BASELINE, *written], experiment)
        defenses = list({row.name: row for row in rows}.values())
        named = DEFAULT_ATTACKS if experiment.attacks is None else experiment.attacks
        known = [BASELINE, *written, *(row.name for row in rows), *named]
        known += [*experiment.checkpoint, *map(row_name, experiment.checkpoint)]
        check_own_options(experiment, known + _expanded(experiment.listed_in_config))
        attacks = [build_attack(name, experiment) for name in named]
        if experiment.attacks is None:
            attacks = [attack for attack in attacks if experiment.norm in (attack.norms or NORMS)]
        if not defenses and not experiment.checkpoint:
            raise ValueError("The table has no rows. Pass --defenses or --checkpoint.")
        gain_over = BASELINE
        if experiment.gain_over:
            gain_over = Defense.parse(experiment.gain_over).name
            check_choice("defense for --gain-over", gain_over, [row.name for row in defenses])
        if experiment.tune_only and not any(map(needs_tuning, defenses)):
            raise ValueError("--tune-only found no defense with anything to tune.")

        # All of the user's code is read before any of it runs, which could change its state.
        own_attacks = [attack.name for attack in attacks if isinstance(attack, OwnAttack)]
        factories = filter(names_factory, [experiment.model, *experiment.checkpoint])
        in_rows = (reference for row in (baseline, *defenses) for reference in row.user_code)
        code = UserCode([*in_rows, *factories, *own_attacks])

        trainer = build_trainer(experiment)
        prober = Prober(code, trainer, workers)
        baseline = prober.identified(trainer.with_start_weights(baseline))
        defenses = [trainer.with_start_weights(row).started_from(baseline) for row in defenses]
        return cls(
            experiment,
            trainer,
            tuple(attacks),
            [prober.identified(row, baseline) for row in defenses],
            baseline,
            given_rows(experiment, prober),
            gain_over,
            code,
            _protocol(_settings(experiment, trainer), attacks, prober),
        )

    @property
    def test_split(self) -> Split:
        """The test images, in an order that puts the attacked ones first."""
        settings = self.protocol.settings
        return attacked_sample(self.trainer.data.test, settings.test_images, settings.sample)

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
                perturb(attack, model, x, y, self.protocol.threat_for(attack))

    def empty_results(self, command: str) -> Results:
        """Return the table's results as they are before any tuning or run."""
        data, protocol, settings = self.trainer.data, self.protocol, self.protocol.settings
        sampling = sample_warnings(data.test, settings.attack_images, settings.sample)
        return Results(
            protocol,
            commands=[public_command(command)],
            columns=[Column.of(attack, protocol.threat_for(attack)) for attack in self.attacks],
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


def _protocol(settings: Settings, attacks: Sequence[Attack], prober: Prober) -> TableProtocol:
    """Return the record of all that the table's figures depend on."""
    trainer, data = prober.trainer, prober.trainer.data
    images, held_out = len(trainer.splits()[0]), len(data.validation or ()) or None
    record = DataRecord(data.fingerprint, data.shape, data.class_names, images, held_out)
    source, weights = prober.shared_network(), trainer.start_weights
    protocol = TableProtocol(data.name, record, settings, {}, source, settings.effort, weights)
    for attack in attacks:
        protocol.stock[attack.name] = attack.settings(protocol.threat_for(attack))
        if isinstance(attack, OwnAttack):
            protocol.stock[attack.name]["source"] = prober.attack(attack.name, attack.options)
    return protocol


def _check_curve_budgets(budgets: tuple[float, ...], norm: Norm, trainer: Trainer) -> None:
    check_budgets(budgets, norm, "--curve-eps")
    if not 0 < max(budgets) <= (most := norm.diameter(math.prod(trainer.data.shape))):
        raise ValueError(f"--curve-eps needs a budget above zero, and none above {most:g}.")


def _settings(experiment: Experiment, trainer: Trainer) -> Settings:
    """Fill in the defaults that depend on the data, and cap each count of images."""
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


# These options of training also concern a model that the table is given.
_OF_EVERY_ROW = {"preset", "model", "eps", "norm"}


def refuse_moot_options(plan: TablePlan, stored: Results) -> None:
    """Refuse an option that affects no row, whether this command's or one that the folder has."""
    experiment, data = plan.experiment, plan.trainer.data
    rows = [*plan.defenses, *_stand_ins(stored)]
    if any(row.fine_tuned for row in plan.defenses):
        rows.append(plan.baseline)
    reads_other_files = bool(experiment.validation_set or experiment.checkpoint)
    needs = [
        *_needs_of_training(plan.protocol.settings, rows),
        *needs_of_data(data, reads_other_files=reads_other_files),
        *_needs_of_measuring(plan, rows),
    ]
    refuse_unmet_needs(experiment, needs)
    for row in plan.defenses:
        if row.grid:
            _check_grid(row, experiment)


def flags_without_effect(stored: Results) -> set[str]:
    """Return the flags that no stored row depends on, which a new row may therefore change."""
    needs = _needs_of_training(stored.protocol.settings, _stand_ins(stored))
    return {flag_name(name) for need in needs if not need.is_met for name in need.options}


def _stand_ins(stored: Results) -> list[Defense]:
    """Rebuild the folder's trained defenses from their names, without importing a user's code."""
    names = stored.trained_rows
    return [Defense(tuple(built_in_parts(name)), name.endswith(FINE_TUNED)) for name in names]


def _needs_of_training(settings: Settings, rows: Sequence[Defense]) -> Iterator[Need]:
    tuning = TuningPlan.model_fields.keys() - {"tuning"}
    training = {*Training.model_fields, *tuning, "hold_out", "validation_set"} - _OF_EVERY_ROW
    yield Need({*training, "compile", "cuda_graphs"}, bool(rows), "no defense is trained")
    yield from needs_of_defenses(settings, rows)
    is_on, is_tuned = settings.tuning != "never", any(map(needs_tuning, rows))
    yield Need(tuning, is_on, "--tuning is never", ["tuning"])
    yield Need(tuning, is_tuned, "no defense has anything left to tune")
    yield Need(
        ["balanced", "validation_set"],
        (is_on and is_tuned) or settings.best_epoch,
        "neither a hyperparameter nor an epoch is selected",
        ["tuning", "best_epoch", "defenses"],
    )
    yield Need(
        ["decay_factors"],
        bool({"decay", "shared"} & set(settings.tune)),
        "--tune lacks the stages decay and shared",
        ["tune"],
    )


def _needs_of_measuring(plan: TablePlan, rows: Sequence[Defense]) -> Iterator[Need]:
    experiment = plan.experiment
    for name in sorted(Attacks.model_fields.keys() - {"attacks"}):
        is_read = any(name in attack.flags for attack in plan.attacks)
        yield Need([name], is_read, "no attack in --attacks takes it", ["attacks", "norm"])
    has_jsma = any(attack.has_own_budget for attack in plan.attacks)
    yield Need(["jsma_images"], has_jsma, "--attacks has no jsma", ["attacks"])
    yield Need(["curve_eps"], experiment.curve_images > 0, "--curve-images is 0", ["curve_images"])
    yield Need(
        ["seeds"],
        bool(rows) or len(experiment.seeds) == 1,
        "a --checkpoint is attacked at one seed",
    )
    yield Need(
        ["model"],
        bool(plan.given) or any(row.network.model is None for row in rows),
        "every defense has a model of its own",
    )


def _check_grid(row: Defense, experiment: Experiment) -> None:
    """Refuse a user's grid of values that tuning would never try."""
    moot = f"The grid of {row.name} would have no effect, since"
    if row.open_setting is None:
        raise ValueError(f"{moot} the defense has no setting left to tune.")
    if experiment.overriding & {"tuning", "tune"}:
        return
    if experiment.tuning == "never":
        raise ValueError(f"{moot} --tuning is never.")
    is_eps = "eps" in experiment.tune and row.open_eps and not row.at_eps(1).open_setting
    if "setting" not in experiment.tune and not is_eps:
        raise ValueError(f"{moot} --tune lacks the stage setting.")
