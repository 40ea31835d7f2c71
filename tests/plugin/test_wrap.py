import pytest
import timm
import torch
from timm.data.random_erasing import RandomErasing
from torch import nn

from gccs_plugin import load, save, wrap
from studies.backbone_sweep import build, check
from support import everything_about, tiny_network

TIMM = [
    *("resnet10t", "efficientnet_b0", "convnext_atto", "test_vit", "densenet121", "dla34"),
    *("deit_tiny_distilled_patch16_224", "levit_128s", "crossvit_9_240", "ghostnet_050"),
    *("repvit_m0_9", "volo_d1_224"),
]
TORCHVISION = [
    *("resnet18", "efficientnet_b0", "convnext_tiny", "vit_b_32", "vgg11", "densenet121"),
    *("squeezenet1_1", "googlenet"),
]


@pytest.mark.parametrize(
    ("library", "name"), [*(("timm", n) for n in TIMM), *(("torchvision", n) for n in TORCHVISION)]
)
def test_stock_backbones(library, name):
    assert check(build(library, name)) == []


@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv4_conv_small", "test_vit", "shvit_s1"])
def test_headless_timm_models(name):
    if not timm.is_model(name):
        pytest.skip("It is newer than the installed timm.")
    assert check(build("timm", name, num_classes=0)) == []


def test_squeezenet_can_give_negative_outputs():
    model = wrap(build("torchvision", "squeezenet1_1"), 50).eval()
    assert model(torch.rand(1, 3, 64, 64)).min() < 0


def test_the_callers_model_survives():
    network = tiny_network()
    before = everything_about(network)["state"]
    model = wrap(network, 3)
    model(torch.rand(4, 1, 8, 8)).sum().backward()
    assert everything_about(network)["state"] == before
    assert all(weight.grad is None for weight in network.parameters())


def test_dtype_modes_and_frozen_weights_are_kept():
    network = timm.create_model("test_resnet").double()
    network.bn1.eval()
    network.conv1.requires_grad_(False)
    model = wrap(network, 3)
    for key in ("modes", "trainable"):
        assert everything_about(model.backbone)[key] == everything_about(network)[key]
    assert model(torch.rand(2, 3, 32, 32).double()).dtype == torch.float64


def test_the_device_is_kept():
    model = wrap(tiny_network().to("meta"), 3, normalize=(0.5, 0.5))
    assert {one.device.type for one in (*model.parameters(), *model.buffers())} == {"meta"}


def test_keep_head_keeps_the_outputs():
    network, x = tiny_network().eval(), torch.rand(3, 1, 8, 8)
    model = wrap(network, 10, keep_head=True, normalize=(0.25, 0.5))
    torch.testing.assert_close(model(x), network((x - 0.25) / 0.5))
    torch.testing.assert_close(wrap(network, 10)(x), network(x))
    assert not torch.allclose(wrap(network, 10, keep_head=False)(x), network(x), atol=1e-3)
    with pytest.raises(ValueError, match="one with 10"):
        wrap(network, 3, keep_head=True, normalize=False)


def test_normalisation_is_the_declared_one_unless_given():
    colour, grey = (timm.create_model("resnet10t", in_chans=count) for count in (3, 1))
    assert wrap(colour, 2).normalize.mean.flatten().tolist() == pytest.approx([0.485, 0.456, 0.406])
    assert wrap(grey, 2).normalize.mean.item() == pytest.approx(0.449)
    assert isinstance(wrap(colour, 2, normalize=False).normalize, nn.Identity)
    assert isinstance(wrap(tiny_network(), 2).normalize, nn.Identity)


@pytest.mark.parametrize("good_batches", [0, 3])
def test_input_that_is_already_normalised_earns_a_warning(good_batches):
    model = wrap(tiny_network(), 2, normalize=(0.5, 0.2))
    for _ in range(good_batches):
        model(torch.rand(2, 1, 8, 8))
    with pytest.warns(UserWarning, match="normalises its own input"):
        model((torch.rand(2, 1, 8, 8) - 0.5) / 0.5)


@pytest.mark.filterwarnings("error")
def test_random_erasing_earns_no_warning():
    erased = RandomErasing(probability=0.25, mode="pixel", device="cpu")(torch.rand(64, 1, 8, 8))
    assert erased.min() < -1
    wrap(tiny_network(), 2, normalize=(0.5, 0.2))(erased)


@pytest.mark.parametrize("normalize", [None, False, (0.5, 0.2)])
def test_a_checkpoint_knows_whether_the_normalisation_was_stated(normalize, tmp_path):
    save(wrap(tiny_network(), 10, normalize=normalize), tmp_path / "model")
    model = load(tmp_path / "model", backbone=tiny_network())
    assert model.normalization_is_stated == (normalize is not None)


def test_ignored_pixels_earn_a_warning():
    with pytest.warns(UserWarning, match="ignore 67%"):
        wrap(timm.create_model("vit_tiny_patch16_224", img_size=28), 10)


class HeadDeclaredFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.body = nn.Linear(6, 5), nn.Linear(4, 6)

    def forward(self, x):
        return self.out(self.body(x))


class Branching(HeadDeclaredFirst):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def test_the_head_is_found_by_data_flow():
    assert wrap(HeadDeclaredFirst(), 3)(torch.rand(2, 4)).shape == (2, 3)


def test_an_ambiguous_head_lists_the_candidates():
    with pytest.raises(ValueError, match=r"head=.*'out', 'body'"):
        wrap(Branching(), 3)
    assert wrap(Branching(), 3, head="out")(torch.rand(2, 4)).shape == (2, 3)


def test_feature_width_adds_a_head():
    features = tiny_network()[:-1]
    with pytest.raises(ValueError, match="feature_width"):
        wrap(features, 3)
    assert wrap(features, 3, feature_width=256)(torch.rand(2, 1, 8, 8)).shape == (2, 3)


def test_a_final_softmax_is_removed():
    model = wrap(nn.Sequential(nn.Linear(4, 5), nn.Softmax(dim=1)), 3)
    assert model(torch.randn(20, 4)).min() < 0


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("test_vit", {"global_pool": ""}, "global_pool"),
        ("resnet10t", {"features_only": True}, "head="),
    ],
)
def test_models_that_are_no_classifiers(name, options, message):
    with pytest.raises(ValueError, match=message):
        wrap(timm.create_model(name, **options), 3)
