import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _reset_accelerate():
    """Accelerate's settings are process-wide, and a Trainer initialises them too."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(
    params=["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA"))]
)
def device(request):
    torch.backends.cudnn.allow_tf32 = False
    return torch.device(request.param)


@pytest.fixture(params=["small pass", "large pass"])
def any_cpu_kernels(request, monkeypatch):
    """A large pass on a CPU uses other kernels. This lets tiny models use them too."""
    if request.param == "large pass":
        monkeypatch.setattr("hintaug_transforms.models.cpu.MIN_PASS_SIZE", 0)


@pytest.fixture
def fast_cpu_kernels(monkeypatch):
    monkeypatch.setattr("hintaug_transforms.models.cpu.MIN_PASS_SIZE", 0)
