import copy

import pytest
import torch
import torchvision

from studies.trimmed import trim


@pytest.mark.parametrize("side", [28, 32])
def test_it_trains_as_the_stock_network_does(side):
    stock = torchvision.models.resnet18(num_classes=10).double()
    trimmed, x = trim(copy.deepcopy(stock)), torch.rand(8, 3, side, side).double()
    for network in (stock, trimmed):
        optimizer = torch.optim.SGD(network.parameters(), 0.01, weight_decay=0.1)
        network(x).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(trimmed(x), stock(x))
    with pytest.raises(ValueError, match="17 to 32"):
        trimmed(torch.rand(2, 3, 64, 64).double())
