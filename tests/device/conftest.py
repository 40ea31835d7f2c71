"""These tests run on the machine's accelerator, or else on a simulated one."""

import os

import pytest
import torch

from device import simulated

_REAL = torch.accelerator.current_accelerator(check_available=True)
IS_SIMULATED = _REAL is None or "GCCS_SIMULATE_DEVICE" in os.environ
DEVICE = simulated.install() if IS_SIMULATED else torch.device(_REAL.type, 0)


@pytest.fixture
def device():
    return DEVICE


@pytest.fixture
def toy(monkeypatch):
    """The simulation's records and rules, for what a real device does not show."""
    if not IS_SIMULATED:
        pytest.skip("It needs the simulated device.")
    simulated.WAITS.clear()
    simulated.GENERATORS_TOUCHED.clear()
    return simulated
