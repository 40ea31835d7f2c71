import numpy as np
import pytest

from gccs_bench.measures import Comparison, accuracy_interval, in_points, paired_difference


def test_wilson_interval_of_a_textbook_case():
    # Newcombe (1998), Statistics in Medicine 17, 857–872: 81 of 263.
    assert accuracy_interval(np.arange(263) < 81) == pytest.approx((0.2553, 0.3662), abs=1e-4)


def test_mcnemar_counts_only_the_images_that_differ():
    first, second = np.arange(100) < 60, np.arange(100) < 54
    assert paired_difference(first, second).p_value == pytest.approx(2 * 0.5**6)
    assert paired_difference(first, first).p_value == 1


def test_an_intervals_end_is_never_printed_as_zero():
    assert in_points(Comparison(-0.01, (-0.02, -0.0003), 0.05)) == "-1.0 (-2.0 to -0.03)"


@pytest.mark.parametrize("seeds", [1, 3])
def test_intervals_cover_the_truth(seeds):
    random, covered = np.random.default_rng(0), []
    for _ in range(300):
        ease = random.random(200)
        luck = random.normal(0, 0.03 * (seeds > 1), (2, seeds, 1))
        noise = random.normal(0, 0.05, (2, seeds, 200))
        first, second = ease + noise + luck < np.array([0.6, 0.5])[:, None, None]
        alone, paired = accuracy_interval(first), paired_difference(first, second).interval
        covered.append([alone[0] < 0.6 < alone[1], paired[0] < 0.1 < paired[1]])
    assert np.mean(covered, axis=0).min() > 0.92
    assert paired[1] - paired[0] < (0.12 if seeds == 1 else 0.6)
