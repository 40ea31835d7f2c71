"""Deciding which of a folder's stored results are still valid, stage by stage."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from gccs_plugin import __version__

from ..defenses.defense import BASELINE, FINE_TUNED, Defense, RowNetwork
from ..models.sources import names_factory
from ..options.parsing import flag_name
from ..rendering.progress import note
from ..storage.output import OutputFolder
from .folder import ANOTHER_FOLDER, stored_results
from .plan import TablePlan, flags_without_effect, refuse_moot_options
from .records import (
    AUDIT_VERSION,
    CODE_KEYS,
    PROTOCOL_VERSION,
    Hyperparameters,
    Results,
    Run,
    Tuning,
    changes,
)
from .runs import Job, is_intact, seeds_by_row
from .tuning import as_tuned, needs_tuning


def trainable_rows(plan: TablePlan, stored: Results) -> dict[str, Defense]:
    """Return this command's rows, and the folder's built-in ones, by name.

    A stored row that has a user's code or a network of its own is left out, since a name in a file
    must never import code or build a network.
    """
    names = stored.trained_rows
    named = {row.name: row for row in plan.defenses}
    is_given = BASELINE in named or bool(plan.baseline.options)
    has_baseline = is_given or not _has_own_network(stored, BASELINE)
    if not has_baseline and any(row.fine_tuned for row in plan.defenses):
        raise ValueError(
            f"Fine-tuning starts from {BASELINE}, which has its own model or transform in this "
            "folder. Give its options again, or name it in --defenses to train it without them."
        )
    rows = {
        name: _stored_row(name, stored)
        for name in names
        if not (Defense.names_user_code(name) or _has_own_network(stored, name))
    }
    needs_baseline = has_baseline and any(name.endswith(FINE_TUNED) for name in [*names, *named])
    if needs_baseline and (plan.baseline.options or BASELINE not in rows):
        # The baseline goes first, in place of any stored one.
        rows.pop(BASELINE, None)
        rows = {BASELINE: plan.baseline, **rows}
    rows |= named
    return {name: row.started_from(rows.get(BASELINE, plan.baseline)) for name, row in rows.items()}


def _has_own_network(stored: Results, row: str) -> bool:
    """Tell whether a stored row has its own network, so that the table's cannot load it."""
    return stored.network_of(row) != RowNetwork()


def _stored_row(name: str, stored: Results) -> Defense:
    row = Defense.parse(name).configured(stored.row_options.get(name, {}))
    return replace(row, own_title=next((run.title for run in stored.runs if run.row == name), None))


class Reuse:
    """Compares a folder with a command, and refuses one that holds another table.

    Attributes:
        results: The table that this command begins with. It has no runs yet.
        rows: Every row that can be trained: this command's, and the folder's built-in ones.
        tuning: The stored hyperparameter searches that are still valid.
    """

    def __init__(self, plan: TablePlan, fresh: Results, output: OutputFolder) -> None:
        self.plan, self.output, experiment = plan, output, plan.experiment
        self.stored = stored = stored_results(output, experiment) or fresh
        refuse_moot_options(plan, stored)
        self.is_earlier = stored.version != __version__
        # For each stage, collect the changes that make its stored results invalid.
        before, now, unused = stored.protocol, fresh.protocol, flags_without_effect(stored)
        training = changes(before.training_key(), now.training_key())
        self.retraining = {key: why for key, why in training.items() if key not in unused}
        self.retuning = changes(before.tuning_key(), now.tuning_key())
        self.reattacking = changes(before.attack_key(), now.attack_key())
        if not stored.tuning:
            self.retuning = {key: why for key, why in self.retuning.items() if key == "tuning"}
        self._refuse_another_table()
        self.rows = trainable_rows(plan, stored)
        self.baseline = self.rows.get(BASELINE, plan.baseline)
        self.edited = self._edited_rows()
        if experiment.reaudit:
            self._refuse_other_networks()
            self.retraining, self.retuning = {}, {}
            self.edited &= {row.name for row in plan.given if row.fingerprint}
        if experiment.tune_only:
            self.reattacking = {}
        self.tuning = self._valid_tuning()
        self.lost = self._lost_rows()
        self.tuning = {
            name: search for name, search in self.tuning.items() if name not in self.lost
        }
        self.results = self._begun(fresh)

    def rows_to_tune(self) -> list[Defense]:
        """Return every row that can be tuned if any lacks a stored search, and otherwise none.

        A new row changes the minimum clean accuracy and the trials that the rows share.
        """
        if self.plan.protocol.settings.tuning == "never" or self.plan.experiment.reaudit:
            return []
        rows = [row for row in self.rows.values() if needs_tuning(row)]
        return rows if any(row.name not in self.tuning for row in rows) else []

    def jobs(self, tuning: Mapping[str, Tuning]) -> list[Job]:
        """Return the folder's runs in their stored order, followed by this command's new ones."""
        plan, stored = self.plan, self.stored
        runs = {(run.row, run.seed): run for run in stored.runs}
        wanted = [*runs]
        if not plan.experiment.reaudit:
            seeds = plan.experiment.seeds
            wanted += [(name, seed) for name, left in stored.pending.items() for seed in left]
            if not plan.experiment.tune_only:
                wanted += [(row.name, seed) for seed in seeds for row in plan.defenses]
                known = {run.row for run in stored.runs}
                wanted += [(row.name, seeds[0]) for row in plan.given if row.name not in known]
        given, jobs = {row.name: row for row in plan.given}, []
        for name, seed in dict.fromkeys(wanted):
            if name in self.lost:
                continue
            row = as_tuned(self.rows[name], tuning) if name in self.rows else given.get(name)
            job, run = Job(name, seed, row), runs.get((name, seed))
            if run and self._is_trained(run, tuning):
                is_finished = self._is_attacked(run)
                if is_finished or self._has_checkpoint(run):
                    # Its outcomes say nothing about other images.
                    kept = run.unattacked() if "sample" in self.reattacking else run
                    job = Job(name, seed, row, kept, is_finished)
            jobs.append(job)
        return jobs

    def replaces_results(self, jobs: Iterable[Job]) -> bool:
        """Tell whether any stored figure will be replaced by a new one."""
        finished = sum(job.is_finished for job in jobs)
        return finished < len(self.stored.runs) or self.tuning.keys() != self.stored.tuning.keys()

    def announce(self) -> None:
        """Say which stored results must be measured again, and why."""
        stored, reasons = self.stored, [*self.retraining.values(), *self.retuning.values()]
        reasons += [
            f"{name} has been edited, or its inputs have changed" for name in sorted(self.edited)
        ]
        if self.plan.experiment.retune and stored.tuning:
            reasons.append("--retune is given")
        elif not self.plan.experiment.reaudit and (
            stored.earlier_tuning or any(map(_has_earlier_protocol, stored.runs))
        ):
            reasons.append("an earlier release tuned and trained its defenses by other rules")
        if reasons and (stored.runs or stored.tuning):
            rows = [run.row for run in stored.runs if not self._is_trained(run, self.tuning)]
            rows += [name for name in stored.tuning if name not in self.tuning]
            self._say(f"these rows are measured again: {', '.join(dict.fromkeys(rows))}", reasons)
        elif not all(map(self._is_attacked, stored.runs)):
            reasons = [*self.reattacking.values()]
            if self.plan.experiment.reaudit:
                reasons.append("--reaudit is given")
            reasons = reasons or ["the figures come from an earlier release's audit"]
            self._say("the stored checkpoints are attacked again", reasons)
        for name in sorted(self.lost):
            note(f"{name} cannot be measured again unless it is named, so it stays in earlier/.")

    def announce_jobs(self, jobs: Sequence[Job]) -> None:
        """Say which stored runs are reused, and which the tuning has outdated."""
        valid = (run for run in self.stored.runs if self._is_trained(run, self.tuning))
        trained = {(run.row, run.seed) for run in valid}
        moved = (job.name for job in jobs if not job.stored and (job.name, job.seed) in trained)
        if names := ", ".join(dict.fromkeys(moved)):
            reason = "tuning selected other values, or a checkpoint is gone"
            self._say(f"{names} must be trained again", [reason])
        for text in reuse_text(seeds_by_row(jobs, finished=True)):
            note(text)
        unchecked = (job.name for job in jobs if job.row is None and self._sources.get(job.name))
        if names := ", ".join(dict.fromkeys(unchecked)):
            note(f"This command does not name {names}, so an edit to its code would go unseen.")

    def _say(self, what: str, reasons: list[str]) -> None:
        note(
            f"In {self.output.path}, {'; '.join(reasons[:4])}. So {what}. The old results will be "
            "kept in earlier/."
        )

    def _refuse_another_table(self) -> None:
        """Raise ValueError if the folder's table has other data or settings.

        An earlier release had other defaults and splits, so for its folders only a flag that the
        user gave can clash.
        """
        experiment = self.plan.experiment
        # After an edit to the code, the same table is measured again.
        clashes = {key: why for key, why in self.retraining.items() if key not in CODE_KEYS}
        retuning = {} if experiment.retune else self.retuning
        if self.is_earlier:
            stated = {"dataset", *map(flag_name, experiment.model_fields_set)}
            # A new audit adds to the stored one, so its images and its budget must be the same.
            if experiment.reaudit:
                stated |= {"data", "eps", "norm"}
            clashes = {key: why for key, why in clashes.items() if key in stated}
            retuning = {key: why for key, why in retuning.items() if key in stated}
        if not (clashes or retuning):
            return
        advice = ANOTHER_FOLDER
        if list(clashes) == ["eps"]:
            budgets = f"{self.stored.protocol.threat.eps:g},{self.plan.protocol.threat.eps:g}"
            advice = f"To attack its models at that budget too, pass --eps {budgets}. {advice}"
        elif not clashes and self.plan.protocol.settings.tuning != "never":
            advice = f"To tune its defenses that way, pass --retune. {advice}"
        reasons = "; ".join([*clashes.values(), *retuning.values()][:4])
        raise ValueError(f"{self.output.path} holds another table: {reasons}. {advice}")

    def _refuse_other_networks(self) -> None:
        """Raise ValueError if --reaudit would load a checkpoint into a different network."""
        for name in sorted(self.edited & self.rows.keys()):
            row = self.rows[name]
            stored_options = self.stored.row_options.get(name, {})
            is_other = RowNetwork.of(row.options) != RowNetwork.of(stored_options)
            # The checkpoint's own recorded outputs will show any change outside the source files.
            is_edited = _files_digest(self._sources.get(name)) != _files_digest(row.source)
            if is_other or (row.network.user_code and is_edited):
                raise ValueError(
                    f"{name} has other options or code than in {self.output.path}, so its "
                    "checkpoint may no longer be the model that was trained. Repeat the table's "
                    "own options, or leave out --reaudit to train it again."
                )

    @property
    def _sources(self) -> dict[str, str | None]:
        tuned = {name: search.source for name, search in self.stored.tuning.items()}
        return tuned | {run.row: run.source for run in self.stored.runs}

    def _edited_rows(self) -> set[str]:
        """Return the stored rows whose code, options or model have changed."""
        stored, sources = self.stored, self._sources
        edited = {
            name
            for name, row in self.rows.items()
            if sources.get(name, row.source) != row.source
            or stored.row_options.get(name, row.options) != row.options
            or not stored.has_same_loss(row)
        }
        if BASELINE in edited:
            edited |= {name for name in stored.row_options if name.endswith(FINE_TUNED)}
        for row in self.plan.given:
            before, now = sources.get(row.name), row.run(0).source
            if before in (None, now):
                continue
            is_function = names_factory(row.name)
            if not (self.is_earlier or is_function or _files_digest(before) == _files_digest(now)):
                raise ValueError(
                    f"{self.output.path} would have two different rows named {row.name}: its file, "
                    "code or flags have changed, or two files share the name. Rename it, change "
                    "--out or pass --overwrite."
                )
            edited.add(row.name)
        return edited & {*stored.tuning, *(run.row for run in stored.runs)}

    def _valid_tuning(self) -> dict[str, Tuning]:
        """Return the stored hyperparameter searches that are still valid."""
        stored, experiment = self.stored, self.plan.experiment
        if experiment.reaudit:
            return stored.tuning
        if self.retraining or self.retuning or experiment.retune or stored.earlier_tuning:
            return {}
        return {name: search for name, search in stored.tuning.items() if name not in self.edited}

    def _lost_rows(self) -> set[str]:
        """Return the outdated rows whose code or model this command lacks."""
        stored, named = self.stored, {*self.rows, *(row.name for row in self.plan.given)}
        lost = {*stored.pending, *(stored.tuning if self.rows_to_tune() else ())} - named
        for run in stored.runs:
            can_be_attacked = self._is_attacked(run) or self._has_checkpoint(run)
            if self.plan.experiment.reaudit and not (can_be_attacked or run.is_given):
                raise ValueError(
                    f"{self.output.path} has no checkpoint of {run.row} at seed {run.seed}. "
                    "Without --reaudit, it is trained again."
                )
            if not run.is_given and _has_own_network(stored, run.row):
                can_be_attacked = self._is_attacked(run)  # Only its row can open its checkpoint.
            if run.row not in named and not (
                can_be_attacked and self._is_trained(run, self.tuning)
            ):
                lost.add(run.row)
        if lost and not self.is_earlier:
            raise ValueError(
                f"{self.output.path} has the row {min(lost)}, which must be measured again with "
                "the others. Name it in --defenses or --checkpoint too, with its options."
            )
        return lost

    def _begun(self, fresh: Results) -> Results:
        """Return the table that this command begins with, which has no runs yet."""
        stored, experiment, protocol = self.stored, self.plan.experiment, fresh.protocol
        commands = list(dict.fromkeys(stored.commands + fresh.commands))
        if experiment.reaudit:  # Everything but the attacks stays as it was measured.
            protocol = stored.protocol.with_attacks_of(protocol)
            shown = {name: getattr(fresh, name) for name in ("columns", "labels", "gain_over")}
            return replace(stored, protocol=protocol, commands=commands, runs=[], **shown)
        if experiment.tune_only and not self.retraining:  # The attacks' settings stay.
            protocol = protocol.with_attacks_of(stored.protocol)
            fresh = replace(fresh, columns=stored.columns, labels=stored.labels)
        if self.tuning:
            protocol = replace(protocol, trial_effort=stored.protocol.trial_effort)
        options = {name: dict(row.options) for name, row in self.rows.items()}
        losses = {name: row.loss_value for name, row in self.rows.items()}
        return replace(
            fresh,
            protocol=protocol,
            commands=commands,
            row_options=stored.row_options | options,
            loss_values=stored.loss_values
            | {name: loss for name, loss in losses.items() if loss is not None},
        )

    def _is_trained(self, run: Run, tuning: Mapping[str, Tuning]) -> bool:
        """Tell whether a run's model is the one that this command would train, or was given."""
        if run.row in self.edited:
            return False
        if run.is_given or self.plan.experiment.reaudit:
            return "data" not in self.retraining
        if self.retraining or _has_earlier_protocol(run):
            return False
        names = [run.row, BASELINE] if run.row.endswith(FINE_TUNED) else [run.row]
        return _selected(names, tuning) == _selected(names, self.stored.tuning)

    def _is_attacked(self, run: Run) -> bool:
        """Tell whether a run's stored figures under attack are still valid."""
        experiment = self.plan.experiment
        if experiment.reaudit or self.reattacking:
            return False
        return run.audit_version == AUDIT_VERSION or experiment.tune_only

    def _has_checkpoint(self, run: Run) -> bool:
        name = run.stored_checkpoint
        return bool(name and is_intact(self.output, name))


def _selected(names: list[str], tuning: Mapping[str, Tuning]) -> list[Hyperparameters | None]:
    return [tuning[name].hyperparameters if name in tuning else None for name in names]


def reuse_text(seeds: Mapping[str, list[int]]) -> list[str]:
    """Return a sentence that names the reused rows, if there are any."""
    rows = [
        f"{name} (seed{'s' if reused[1:] else ''} {', '.join(map(str, reused))})"
        for name, reused in seeds.items()
    ]
    return [f"Reused from the folder, and not measured again: {', '.join(rows)}."] if rows else []


def _files_digest(source: str | None) -> str:
    """Return the part of a row's source that stands for its files, without the fingerprint."""
    return (source or "").partition("+")[0]


def _has_earlier_protocol(run: Run) -> bool:
    return not run.is_given and run.protocol_version != PROTOCOL_VERSION
