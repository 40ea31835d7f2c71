"""The sparse balls, against general solvers."""

from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

from gccs_plugin.adversarial.norms import L0, L1, Ball

SEEDS = st.integers(0, 1000)


def centre_and_noise(seed, values):
    torch.manual_seed(seed)
    return (1.6 * torch.rand(1, 1, 1, values) - 0.3).clamp(0, 1), torch.randn(1, 1, 1, values)


def highest_in_l1(centre, direction, eps):
    x, direction = centre.flatten().double().numpy(), direction.flatten().double().numpy()
    room = np.where(direction > 0, 1 - x, x)
    return -linprog(-np.abs(direction), [np.ones_like(x)], [eps], bounds=np.c_[0 * x, room]).fun


@given(SEEDS, st.floats(0.01, 30))
def test_the_l1_corner_solves_the_linear_programme(seed, eps):
    centre, gradient = centre_and_noise(seed, 60)
    change = L1().corner(Ball(centre, eps, L1()), gradient) - centre
    assert change.abs().sum() <= eps + 1e-4
    assert float((change * gradient).sum()) == pytest.approx(
        highest_in_l1(centre, gradient, eps), 1e-4
    )


@given(SEEDS, st.floats(0.01, 10))
def test_no_point_of_the_l1_ball_is_nearer_than_the_projection(seed, eps):
    centre, offset = centre_and_noise(seed, 20)
    change = Ball(centre, eps, L1()).project(centre + offset) - centre
    assert change.abs().sum() <= eps + 1e-5 and (centre + change - 0.5).abs().max() <= 0.5 + 1e-6
    # On a convex set, the projection is the farthest point in the direction that it came from.
    outwards = offset - change
    assert highest_in_l1(centre, outwards, eps) <= (change * outwards).sum() + 1e-4


@given(SEEDS, st.integers(1, 4))
def test_the_l0_projection_is_the_best_of_all_subsets(seed, eps):
    centre, offset = centre_and_noise(seed, 7)
    wanted = centre + offset
    masks = [torch.isin(torch.arange(7), torch.tensor(one)) for one in combinations(range(7), eps)]
    nearest = min(wanted.dist(wanted.clamp(0, 1).where(mask, centre)) for mask in masks)
    projected = Ball(centre, eps, L0()).project(wanted)
    assert (projected != centre).sum() <= eps
    assert float(wanted.dist(projected)) == pytest.approx(float(nearest), abs=1e-5)
