"""The rule that chooses among the interpolated models."""

import pytest
import torch

from gccs_bench.hardening.search import Candidate, Selection


def chosen_from(scores, robust=0.1):
    """The scores are clean, robust and balanced accuracy, on enough images to be certain."""
    selection = Selection.within(0.03, Candidate("as given", 0, 0.9, robust, 0.8), 1000)
    for coefficient, one in scores.items():
        selection = selection.updated(Candidate("default", coefficient, *one))
    return selection


def selection_on(was_right, labels, candidates):
    """Each candidate has its outcomes on the images, and its robust accuracy."""

    def scored(coefficient, is_right, robust):
        outcomes = {"was_right": was_right, "is_right": is_right, "labels": labels}
        return Candidate.scored("default", coefficient, robust, **outcomes)

    selection = Selection.within(0.03, scored(0, was_right, 0), len(labels))
    for coefficient, (is_right, robust) in candidates.items():
        selection = selection.updated(scored(coefficient, is_right, robust))
    return selection


def losing(images, lost):
    """The original model is right on 90% of the images, and each candidate loses some of those."""
    rows = torch.arange(images)
    was_right = rows < 0.9 * images
    candidates = {
        coefficient: (was_right & (rows >= count), robust)
        for coefficient, (count, robust) in lost.items()
    }
    return selection_on(was_right, rows % 5, candidates)


def test_the_most_robust_interpolation_within_both_limits_is_chosen():
    scores = {1: (0.8, 0.7, 0.8), 0.8: (0.87, 0.6, 0.77), 0.6: (0.9, 0.3, 0.8)}
    assert chosen_from(scores).chosen.share == 0.8 and chosen_from(scores).ruled_out.share == 1
    assert chosen_from(scores | {0.8: (0.9, 0.6, 0.76)}).chosen.share == 0.6
    assert chosen_from(scores, robust=0.65).chosen is None
    assert chosen_from(scores | {1: (0.9, 0.7, 0.8)}).ruled_out is None


def test_a_tie_goes_to_the_more_accurate_model():
    assert chosen_from({0.8: (0.9, 0.6, 0.9), 0.6: (1, 0.6, 0.9)}).chosen.share == 0.6


def test_a_step_is_halved_only_where_the_limit_costs_robustness():
    def next_after(more):
        scores = {1.0: (0.1, 0.7, 0.1), 0.9: (0.1, 0.65, 0.1), 0.8: (0.9, 0.6, 0.9)}
        return chosen_from(scores | more).coefficient_nearer_the_limit()

    assert next_after({}) == 0.85
    assert next_after({0.85: (0.9, 0.62, 0.9)}) == 0.875
    assert next_after({0.85: (0.1, 0.62, 0.1)}) == 0.825
    assert next_after({0.9: (0.1, 0.5, 0.1)}) is None


def test_five_images_of_fifty_do_not_cost_a_far_more_robust_model():
    selection = losing(50, {1: (5, 0.58), 0.5: (0, 0.44)})
    assert selection.chosen.share == 1 and selection.is_uncertain(selection.chosen)


def test_a_small_gain_does_not_excuse_a_measured_miss():
    selection = losing(50, {1: (5, 0.58), 0.5: (0, 0.56)})
    assert selection.chosen.share == 0.5
    assert "may be over the limit" in selection.objection(selection.candidates[0])


def test_a_clear_miss_is_rejected_on_few_images():
    selection = losing(50, {1: (12, 0.58)})
    assert selection.chosen is None
    assert selection.objection(selection.candidates[0]) == "over the limit"


def test_the_limit_is_strict_on_a_thousand_images():
    selection = losing(1000, {1: (31, 0.6), 0.5: (30, 0.2)})
    assert selection.chosen.share == 0.5 and not selection.is_uncertain(selection.chosen)


@pytest.mark.parametrize("images", [50, 200])
@pytest.mark.parametrize("gained", [0, 0.07])
def test_a_model_exactly_at_the_limit_is_rejected_at_most_one_time_in_ten(images, gained):
    generator, rejected = torch.Generator().manual_seed(0), 0
    for _ in range(200):
        draws = torch.rand(images, generator=generator)
        was_right, is_right = draws < 0.8, (draws > 0.03 + gained) & (draws < 0.8 + gained)
        labels = torch.randint(5, (images,), generator=generator)
        rejected += selection_on(was_right, labels, {1: (is_right, 0.6)}).chosen is None
    assert rejected <= 20
