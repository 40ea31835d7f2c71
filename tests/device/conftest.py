"""These tests run on the machine's accelerator, or else on a simulated one."""

import os

import pytest
import torch

from device import simulated

_REAL = torch.accelerator.current_accelerator(check_available=True)
IS_SIMULATED = _REAL is None or "GCCS_SIMULATE_DEVICE" in os.environ
DEVICE = simulated.install() if IS_SIMULATED else torch.device(_REAL.type, 0)


def pytest_collection_modifyitems(items):
    """Those of the simulation are left out, so that no run on a real device has to skip any."""
    items[:] = [item for item in items if IS_SIMULATED or "toy" not in item.fixturenames]


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture
def toy(monkeypatch):
    """The simulation's records and rules, for what a real device does not show."""
    simulated.WAITS.clear()
    simulated.GENERATORS_TOUCHED.clear()
    return simulated
