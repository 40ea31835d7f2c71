"""Tuning a table's rows together, stage by stage."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ..defenses import Defense
from ..progress import track
from ..results import Hyperparameters, Trial, Tuning
from ._search import SHARED, Search, as_tuned, shared_rounds
from ._selection import clean_floor, select
from ._trials import Attempt, TrialRunner

# Trials that need not run again, by their row's name and their hyperparameters.
Known = dict[tuple[str, Hyperparameters], Trial]


@dataclass(frozen=True)
class Tuner:
    """The result depends on the set of rows, and not on the order in which they joined a folder."""

    runner: TrialRunner
    baseline: Defense  # What fine-tuned rows start from.
    earlier: Sequence[Mapping[str, Tuning]]  # Searches of the same rows, under the same settings.

    def tune(self, rows: Sequence[Defense]) -> dict[str, Tuning]:
        """Fine-tuned rows start from the baseline as it was tuned, so they come second."""
        tuning = self._search([row for row in rows if not row.fine_tuned], {})
        return tuning | self._search([row for row in rows if row.fine_tuned], tuning)

    def _search(self, rows: list[Defense], settled: Mapping[str, Tuning]) -> dict[str, Tuning]:
        if not rows:
            return {}
        searches = {row: Search(row, self.runner.trainer, self.runner.settings) for row in rows}
        known = self._known(rows[0].fine_tuned, settled)
        others = {name: one.selected for name, one in settled.items()}
        selected: dict[str, Trial] = {}
        for stage, is_late in self._steps():
            for search in searches.values():
                if stage == SHARED:
                    search.add_shared(others | selected, is_late)
                else:
                    search.add(stage)
            self._run_new_trials(searches, known, settled)
            trials = {
                row.name: [known[row.name, values] for values in search.tried]
                for row, search in searches.items()
            }
            floor = clean_floor([one.trials for one in settled.values()] or trials.values())
            selected = select(trials, floor, others.values())
            for row, search in searches.items():
                search.best = selected[row.name].hyperparameters
        return {row.name: _record(row, selected[row.name], trials[row.name], floor) for row in rows}

    def _steps(self) -> Iterator[tuple[str, bool]]:
        """The shared stage has rounds of one trial, so that each sees what the last one found."""
        for stage in self.runner.settings.tune:
            rounds = shared_rounds(self.runner.settings) if stage == SHARED else 1
            yield from ((stage, number >= rounds / 2) for number in range(rounds))

    def _known(self, fine_tuned: bool, settled: Mapping[str, Tuning]) -> Known:
        known: Known = {}
        for search in self.earlier:
            if not fine_tuned or self._start(search) == self._start(settled):
                for name, tuning in search.items():
                    known |= {(name, trial.hyperparameters): trial for trial in tuning.trials}
        return known

    def _start(self, tuning: Mapping[str, Tuning]) -> Hyperparameters:
        schedule = self.runner.trainer.schedule(as_tuned(self.baseline, tuning))
        return Hyperparameters(None, schedule.weight_decay, schedule.learning_rate)

    def _run_new_trials(
        self, searches: Mapping[Defense, Search], known: Known, settled: Mapping[str, Tuning]
    ) -> None:
        workers, repeats = self.runner.pieces.workers, range(self.runner.settings.trial_repeats)
        starts = [Attempt(self.baseline, self._start(settled), repeat) for repeat in repeats]
        new = {
            (row.name, values): [
                Attempt(row, values, repeat, starts[repeat] if row.fine_tuned else None)
                for repeat in repeats
            ]
            for row, search in searches.items()
            for values in search.tried
            if (row.name, values) not in known
        }
        attempts = [attempt for trial in new.values() for attempt in trial]
        if any(attempt.start for attempt in attempts):
            for start in workers.share(starts):
                self.runner.trained(start)
            workers.barrier()
        for attempt in workers.share(track(attempts, "Tuning")):
            self.runner.scored(attempt)
        workers.barrier()
        for key, trial in new.items():
            known[key] = Trial.pooled(list(map(self.runner.scored, trial)))


def _record(row: Defense, best: Trial, trials: list[Trial], floor: float) -> Tuning:
    return Tuning(
        best.setting,
        best.weight_decay,
        best.learning_rate,
        trials,
        eps_factor=best.eps_factor,
        clean_floor=floor,
        source=row.source,
    )
