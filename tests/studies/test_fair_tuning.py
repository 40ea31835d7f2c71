import torch

from gccs_bench.results import CLEAN, WORST_CASE, Outcomes
from studies.fair_tuning import missed_gains, vanishing_gaps

WEAK, STRONG = (0.002, 0.05), (0.008, 6.4)


def runs(clean, worst_case):
    first = {CLEAN: clean, WORST_CASE: worst_case}
    return [{key: vars(Outcomes.of(torch.arange(100) < count)) for key, count in first.items()}]


def test_a_gap_that_comes_from_the_decay_is_found_and_a_real_one_is_not():
    cells = {(row, WEAK): runs(98, 25) for row in ("plain", "lucky")}
    cells |= {(row, STRONG): runs(98, 54) for row in ("plain", "lucky")}
    unfair = {"plain": WEAK, "lucky": STRONG}
    assert len([*vanishing_gaps(cells, unfair)]) == len([*missed_gains(cells, unfair)]) == 1
    cells["plain", STRONG] = runs(98, 27)
    assert not [*vanishing_gaps(cells, unfair), *missed_gains(cells, unfair)]
