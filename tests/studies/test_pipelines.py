"""Our input and logits against those of each library's own pipeline."""

import pytest
import torch

from gccs_plugin._support.preprocessing import Normalize
from studies import pipelines
from studies.pipelines import DIFFERS, MATCHES, REFUSED, UNBUILT

pytestmark = pytest.mark.filterwarnings("ignore")
BOTH = {"audit": MATCHES, "wrap": MATCHES}


@pytest.mark.slow
@pytest.mark.parametrize("family", pipelines.TRANSFORMERS_FAMILIES)
def test_each_transformers_family_matches_or_is_refused(family, tmp_path):
    found = pipelines.compare_transformers(family, tmp_path)
    if found["audit"].startswith(UNBUILT):
        pytest.skip(found["audit"])
    refusals = {
        **dict.fromkeys(("imagegpt", "shieldgemma2", "siglip2"), "not pixels alone"),
        "perceiver": "Pass head=",
        "textnet": "pass --image-size",
    }
    refused = [verdict for verdict in found.values() if verdict != MATCHES]
    assert all(one.startswith(REFUSED) and refusals[family] in one for one in refused), found


def test_one_family_of_each_library(tmp_path_factory):
    folder = tmp_path_factory.mktemp
    assert pipelines.compare_transformers("timm_wrapper", folder("a")) == BOTH
    assert pipelines.compare_timm("test_vit", folder("b")) == BOTH
    assert pipelines.compare_torchvision("squeezenet1_1", folder("c")) == BOTH


def test_a_lost_step_would_be_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(Normalize, "forward", lambda _, x: torch.clone(x))
    found = pipelines.compare_timm("test_resnet", tmp_path)
    assert all(verdict.startswith(DIFFERS) for verdict in found.values())
