"""The simulated device cannot be uninstalled, so these tests run in processes of their own, which workers can share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"))


@pytest.mark.parametrize("device", ["sim", CUDA])
@pytest.mark.parametrize("chosen", ["an_edit", "a_task", "not an_edit and not a_task"])
def test_every_edit_format_and_task_on_a_device(chosen, device):
    cases = Path(__file__).with_name("on_a_device.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "-k", chosen, cases]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HEADSHEAR_TEST_DEVICE": device})
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-2000:]
