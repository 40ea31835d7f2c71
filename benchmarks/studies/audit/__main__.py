"""The audit beside its peers: robust images, passes and time, in one run.

Run it with OMP_NUM_THREADS=1. This project's models are trained once and kept in --models.
docs/evidence.md says how to install the peers.

--published and its subfolders hold NAME.safetensors for each model, and an index.json with these
keys under each name:

    layers, mean, std    lists of a class in torch.nn and its arguments, unless networks.py builds
                         the model; and its normalisation
    arguments, random    instead, those of resnet20.py, and whether the model draws noise
    dataset, images      MNIST, FashionMNIST, CIFAR10 or cifar100, and indices into its test set
    norm, eps            the budget; eps_is_ours is true if the model's authors report none
    repo or source, path, commit, licence        its source
    broken_by_solver, proved_robust    optional indices, from a verifier
"""

from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from gccs_plugin.adversarial.norms import NORMS

from ..records import Record, Records, study_parser
from .cases import Case, Published, PublishedResNet, Sources, all_cases
from .distances import measure_distances, print_distances
from .measuring import AUDIT, Contest
from .tables import print_tables

_PARTS = ("peers", "efforts", "distances")  # Only the first is timed.
_WITHOUT_GRADIENTS = ("mnist_thresholded_cnn", "mnist_binarised_mlp")  # adv-lib needs them.


def _contest(case: Case) -> Contest:
    return Contest(case.model(), *case.images(), case.norm, case.eps, case.is_random)


def measure(case: Case, known_peers: Record | None = None) -> Record:
    contest = _contest(case)
    contest.warm_up()
    record = {
        "half": case.half,
        "random": case.is_random,
        "images": len(contest.x),
        "clean": contest.count(contest.standing(contest.x)),
        AUDIT: contest.audit(),
        "peers": known_peers or {name: contest.peer(peer) for name, peer in contest.peers.items()},
    }
    if not isinstance(case, Published):
        return record
    credit = ("repo", "source", "path", "commit", "licence")
    return record | {"source": {key: case.entry[key] for key in credit if key in case.entry}}


def measure_efforts(case: Published) -> Record:
    """Measure the other efforts, and the standard one on the images that a verifier has decided."""
    contest = _contest(case)
    record = {effort: _without_time(contest.audit(effort)) for effort in ("quick", "thorough")}
    for key in filter(case.knows, ("broken_by_solver", "proved_robust")):
        x, y = case.images(key)
        broken = len(replace(contest, x=x, y=y).audit()["fallen"])
        record[key] = {"images": len(x), "broken": broken}
    return record


def _without_time(run: Record) -> Record:
    return {key: value for key, value in run.items() if key != "seconds"}


def measure_untimed(case: Case, earlier: Records) -> Record:
    """Measure the audit without timing it, and reuse the peers' results on published weights."""
    key = {"model": case.name, "norm": case.norm, "eps": case.eps}
    known = earlier.read(**key) if isinstance(case, Published) else []
    record = measure(case, known[0]["peers"] if known else None)
    peers = {name: _without_time(run) for name, run in record["peers"].items()}
    return record | {AUDIT: _without_time(record[AUDIT]), "peers": peers}


def beside(records: Records, part: str) -> Records:
    return Records(records.path.with_stem(f"{records.path.stem}-{part}"))


def known_distances(case: Case, earlier: Records | None) -> Record | None:
    if earlier is None or not isinstance(case, Published):
        return None
    known = beside(earlier, "distances").read(model=case.name, norm=case.norm)
    return known[0]["runs"] if known else None


def main() -> None:
    parser = study_parser(__doc__, "audit")
    parser.add_argument("--published", type=Path, metavar="FOLDER", help="other people's models")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--norms", nargs="+", choices=list(NORMS), default=list(NORMS))
    parser.add_argument("--cifar10", default="cifar10", help="or an .npz file of it")
    parser.add_argument("--cifar100", default="cifar100", help="likewise")
    parser.add_argument("--data-dir", type=Path, default=Path("data"))
    parser.add_argument("--models", type=Path, default=Path("runs/audit-models"))
    parser.add_argument("--only", nargs="+", metavar="MODEL", help="measure these models alone")
    parser.add_argument(
        "--untimed",
        type=lambda text: Records(Path(text)),
        metavar="FILE",
        help="time nothing, and take the peers' results on published models from these records",
    )
    options = parser.parse_args()

    sources = Sources(
        options.data_dir, options.cifar10, options.cifar100, options.models, options.published
    )
    efforts, distances = (beside(options.records, part) for part in _PARTS[1:])
    measured = partial(measure_untimed, earlier=options.untimed) if options.untimed else measure
    for norm, case in product(options.norms, all_cases(sources)):
        if case.norm != norm or case.name not in (options.only or [case.name]):
            continue
        key = {"model": case.name, "norm": norm}
        if "peers" in options.parts:
            options.records.once(key | {"eps": case.eps}, measured, case)
        # Our own models differ each time they are trained, so two records of one need not match.
        is_fixed = isinstance(case, Published) and not case.is_random
        if "efforts" in options.parts and is_fixed and not NORMS[norm].is_sparse:
            efforts.once(key, measure_efforts, case)
        has_peers = case.name not in _WITHOUT_GRADIENTS and not isinstance(case, PublishedResNet)
        if "distances" in options.parts and has_peers:
            distances.once(key, measure_distances, case, known_distances(case, options.untimed))
    print_tables(options.records, efforts, beside(options.records, "further-runs"))
    print_distances(distances)


if __name__ == "__main__":
    main()
