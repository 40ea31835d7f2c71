"""`--reaudit`: a table's stored rows, attacked again from their checkpoints."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ..output_files import keep_copies
from ..progress import note, tick, track
from ..report import FILES, claim_report_files, write_report
from ..results import AUDIT_VERSION, RESULTS_FILE, WEAK_AUDIT, WORST_CASE, Outcomes, Results, Run
from ..user_models import ModelOptions
from ..workers import Workers
from ._evaluation import Evaluation
from ._folder import CHECKPOINTS, Folder
from ._given import GivenFile, GivenModel
from ._joining import joined
from ._lock import held
from ._pieces import Pieces
from ._table import Table


def reaudit(table: Table, fresh: Results, folder: Folder, workers: Workers) -> Results:
    """results.json changes only once every row is done, so it never mixes two efforts."""
    if workers.size > 1:
        raise ValueError("--reaudit runs in one process. Start it without torchrun.")
    if not folder.results_file.exists():
        raise ValueError(
            f"{folder.path} has no table to audit again. Repeat the table's own command, with its "
            "folder as --out."
        )
    with held(folder.path):
        results = joined(table, fresh, folder.read(), folder.path)
        files = [_checkpoint(run, folder.path, table) for run in results.runs]
        claim_report_files(folder.results_file)
        pieces = Pieces(folder.path, results.protocol, workers)
        pieces.path.mkdir(parents=True, exist_ok=True)
        keys = [
            ["reaudit", file.identity, run.seed]
            for file, run in zip(files, results.runs, strict=True)
        ]
        runs = [
            pieces.once(key, Run, partial(_attacked_again, run, file, table, pieces, key))
            for run, file, key in track(list(zip(results.runs, files, keys, strict=True)), "Rows")
        ]
        kept = keep_copies(folder.path, [RESULTS_FILE, *FILES])
        note(f"The earlier results are kept in {kept}.")
        folder.write(replace(results, runs=runs))
        for key in keys:
            pieces.discard(key)
        write_report(folder.read(), folder.path)
        return folder.read()


def _checkpoint(run: Run, folder: Path, table: Table) -> GivenFile:
    path = folder / CHECKPOINTS / Path(run.checkpoint or "").name
    if not path.is_file():
        raise ValueError(
            f"{folder} has no checkpoint of {run.row} at seed {run.seed}, so it cannot be audited "
            "again."
        )
    return GivenFile(path, ModelOptions(table.trainer.setup.model))


def _attacked_again(run: Run, file: GivenFile, table: Table, pieces: Pieces, key: object) -> Run:
    if run.collapsed:
        return run
    model = GivenModel(file, table.trainer).model
    evaluation = Evaluation(model, table.trainer.data, table.plan, run.seed, pieces, key)
    with model.register_forward_pre_hook(tick):
        again = evaluation.completed(run, None)
    evaluation.discard_examples()
    others = [
        replace(one, outcomes=_lowest(one.outcomes, run.at(one.eps).outcomes))
        for one in again.at_other_eps
    ]
    again = replace(
        again,
        outcomes=_lowest(again.outcomes, run.outcomes),
        at_other_eps=others,
        outputs=run.outputs,
        audit_version=AUDIT_VERSION,
        notes=[text for text in run.notes if text != WEAK_AUDIT],
    )
    before, after = (one.outcomes[WORST_CASE].accuracy for one in (run, again))
    note(f"{run.row}, seed {run.seed}: worst case {after:.1%}, where it was {before:.1%}")
    return again


def _lowest(now: dict[str, Outcomes], before: dict[str, Outcomes]) -> dict[str, Outcomes]:
    """An image that the earlier audit broke stays broken."""
    left = now[WORST_CASE].unpacked() * before[WORST_CASE].unpacked()
    return now | {WORST_CASE: Outcomes.of(torch.from_numpy(left > 0))}
