import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gccs_bench.training._small_maps import small_maps_as_products


def results(layer, x):
    y = checkpoint(layer, x, use_reentrant=False)
    return y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 1), {"kernel_size": 3, "padding": 1}),
        ((7, 8), {"kernel_size": 3, "padding": 1, "stride": 2, "bias": False}),
        ((3, 5), {"kernel_size": (2, 3), "padding": (1, 2), "dilation": (1, 2), "stride": (2, 1)}),
    ],
)
def test_products_give_the_convolution_and_its_gradients(shape, options, layout):
    torch.manual_seed(0)
    layer = nn.Conv2d(200, 220, **options).double().to(memory_format=layout)
    x = torch.randn(3, 200, *shape).double().to(memory_format=layout).requires_grad_()
    with small_maps_as_products(layer):
        found = results(layer, x)
        twin = copy.deepcopy(layer)
    expected = results(layer, x)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(twin(x), expected[0])
    assert found[0].is_contiguous(memory_format=layout)
    assert "Convolution" in expected[0].grad_fn.name()
    assert "Convolution" not in found[0].grad_fn.name()


@pytest.mark.parametrize(
    "options", [{"groups": 2}, {"padding": "same"}, {"padding": 1, "padding_mode": "reflect"}]
)
def test_other_convolutions_give_what_they_gave(options):
    layer, x = nn.Conv2d(256, 256, 3, **options), torch.randn(2, 256, 4, 4)
    with small_maps_as_products(layer):
        found = layer(x)
    assert torch.equal(found, layer(x))
