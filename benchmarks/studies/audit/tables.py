"""The tables that the study prints."""

from collections import Counter
from collections.abc import Callable

from ..records import Record, Records, print_table
from .cases import HELD_OUT, TUNING
from .measuring import AUDIT

_GROUPS = {"L∞ and L2": ("linf", "l2"), "L1": ("l1",), "L0": ("l0",)}
_PARTS: dict[str, Callable[[Record], bool]] = {
    HELD_OUT: lambda case: case["half"] == HELD_OUT,
    TUNING: lambda case: case["half"] == TUNING,
    "random": lambda case: case["random"],
    "not random": lambda case: not case["random"],
    "all": lambda case: True,
}


def best_peer(case: Record) -> tuple[str, Record]:
    """Return the strongest peer, and of equally strong ones the cheapest."""
    peers: dict[str, Record] = case["peers"]
    return min(peers.items(), key=lambda named: (named[1]["standing"], named[1]["passes"]))


def print_tables(records: Records, efforts: Records, further_runs: Records) -> None:
    """Print the study. Of `further_runs`, only the images that they broke count."""
    everything = sorted(records.read(), key=lambda case: case["half"])
    for case in everything:
        for more in efforts.read(model=case["model"], norm=case["norm"]):
            case |= more
        case["further runs"] = further_runs.read(model=case["model"], norm=case["norm"])
    totals = []
    for title, norms in _GROUPS.items():
        if cases := [case for case in everything if case["norm"] in norms]:
            print(f"{title}. Each pair is the audit, then its best peer.\n")
            print_table(map(_row, cases))
            for part, belongs in _PARTS.items():
                if chosen := list(filter(belongs, cases)):
                    totals.append({"norm": title, "models": part} | _total(chosen))
    print_table(totals)
    print_table(_effort(everything, name) for name in ("quick", AUDIT, "thorough"))
    print_table(_stages(everything, half) for half in (TUNING, HELD_OUT))
    for case in everything:
        for remark in _remarks(case):
            print(f"- {case['model']}, {case['norm']}: {remark}")


def _row(case: Record) -> Record:
    ours, (name, theirs) = case[AUDIT], best_peer(case)
    return {
        **{key: case[key] for key in ("model", "half", "norm")},
        "eps": f"{case['eps']:.3g}",
        "images": case["images"],
        "peer": name,
        "standing": f"{_count(ours['standing'])}, {_count(theirs['standing'])}",
        "after all attacks": "" if case["random"] else _left_by_all(case),
        "passes per image": ", ".join(
            f"{run['passes'] / case['images']:,.0f}" for run in (ours, theirs)
        ),
        "seconds": f"{ours['seconds']:.1f}, {theirs['seconds']:.1f}" if "seconds" in ours else "",
    }


def _left_by_all(case: Record) -> int:
    records = [case, *case["further runs"]]
    names = ("quick", AUDIT, "thorough")
    efforts = [record[name] for record in records for name in names if name in record]
    fallen = {image for run in (*efforts, *case["peers"].values()) for image in run["fallen"]}
    return case["images"] - len(fallen)


def _total(cases: list[Record]) -> Record:
    ours, theirs = [case[AUDIT] for case in cases], [best_peer(case)[1] for case in cases]

    def ratios(key: str) -> str:
        pairs = [(a[key], b[key]) for a, b in zip(ours, theirs, strict=True) if key in a]
        if not pairs:
            return ""
        total = sum(peer for _, peer in pairs) / sum(audit for audit, _ in pairs)
        least = min(peer / audit for audit, peer in pairs)
        part = f", on {len(pairs)} of {len(cases)} models" if len(pairs) < len(cases) else ""
        return f"{total:.1f} ({least:.1f}){part}"

    gaps = (
        100 * (audit["standing"] - peer["standing"]) / case["images"]
        for case, audit, peer in zip(cases, ours, theirs, strict=True)
    )
    return {
        "images": _sum(cases, "images"),
        "standing": ", ".join(_count(_sum(runs, "standing")) for runs in (ours, theirs)),
        "worst gap, points": f"{max(gaps):+.1f}",
        "times fewer passes (least)": ratios("passes"),
        "times faster (least)": ratios("seconds"),
    }


def _effort(everything: list[Record], name: str) -> Record:
    cases = [case for case in everything if "thorough" in case]
    runs, images = [case[name] for case in cases], _sum(cases, "images")
    return {
        "effort": "standard" if name == AUDIT else name,
        "models": len(cases),
        "standing": _sum(runs, "standing"),
        "passes per image": round(_sum(runs, "passes") / max(images, 1)),
    }


def _stages(everything: list[Record], half: str) -> Record:
    """Count the images that each stage of the audit broke, in any norm."""
    broken: Counter[str] = Counter()
    for case in (case for case in everything if case["half"] == half and not case["random"]):
        before = case["clean"]
        for stage, left in case[AUDIT]["left_after"].items():
            broken[stage], before = broken[stage] + before - left, left
    return {"broken in": half, **broken}


def _count(images: float) -> str:
    return f"{images:,}" if isinstance(images, int) else f"{images:,.1f}"


def _remarks(case: Record) -> list[str]:
    remarks = []
    if solver := case.get("broken_by_solver"):
        remarks.append("broke {broken} of {images} images that a solver broke.".format(**solver))
    if proved := case.get("proved_robust"):
        remarks.append("broke {broken} of {images} images proved robust.".format(**proved))
    for name, run in ({"The audit": case[AUDIT]} | case["peers"]).items():
        remarks += [f"{name} warns: {warning}" for warning in run["warnings"]]
    return remarks


def _sum(records: list[Record], key: str) -> float:
    return sum(record[key] for record in records)
