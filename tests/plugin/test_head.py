import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist, pdist

from gccs_plugin import Simplex, VoronoiHead
from processes import python


@given(classes=st.integers(2, 20), mean=st.floats(0.5, 70), seed=st.integers(0, 1000))
def test_decision_is_the_brute_force_nearest_centre(classes, mean, seed):
    simplex = Simplex(classes, target_mean=mean)
    z = mean * torch.randn(30, classes, generator=torch.Generator().manual_seed(seed)).double()
    expected = cdist(z.numpy(), simplex.centres().numpy())
    head = VoronoiHead(simplex)
    assert head.distances(z).numpy() == pytest.approx(expected, rel=1e-5)
    assert head.predict(z).tolist() == expected.argmin(axis=1).tolist()


def test_centres_form_a_regular_simplex():
    assert pdist(Simplex(5).centres().numpy()) == pytest.approx(7 * 2**0.5)


def test_margin_is_the_distance_to_the_wall():
    simplex, z = Simplex(4), 3 * torch.randn(50, 4)
    centres = simplex.centres()
    own, competitor = z.topk(2).indices.T
    towards = (centres[competitor] - centres[own]) / (7 * 2**0.5)
    on_wall = z + VoronoiHead(simplex).margin(z)[:, None] * towards
    distances = [(on_wall - centres[side]).norm(dim=1) for side in (own, competitor)]
    torch.testing.assert_close(*distances)
    assert (VoronoiHead(simplex).margin(z, competitor) < 0).all()


def test_one_class_is_refused():
    with pytest.raises(ValueError, match="at least 2"):
        Simplex(1)


def test_importing_the_core_imports_no_toolkit():
    script = "import sys, gccs_plugin; print(*{name.split('.')[0] for name in sys.modules})"
    assert not {"art", "torchattacks", "timm", "gccs_bench"} & set(python("-c", script).split())
