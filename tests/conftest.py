import gc
import os
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import rotloss

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def pytest_configure():
    # Inductor's C++ code compiles faster without vector instructions. This does not affect our kernels.
    os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
    if torch.__version__ < "2.10":  # From that release on, `fullgraph=True` implies this setting.
        torch._dynamo.config.capture_dynamic_output_shape_ops = True
    if INTERPRETED:
        from rotloss.gpu.interpreter import accelerate

        accelerate()


def pytest_collection_finish():
    gc.freeze()  # Otherwise each garbage collection walks all the imported modules and collected tests.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["interpreter" if INTERPRETED else "cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def on(request):
    """Where a test runs. test_backends.py runs the tests that ask for this again, in the interpreter."""
    backend = "cpu" if request.param == "cpu" else "triton"
    device = "cuda" if request.param == "gpu" else "cpu"
    return SimpleNamespace(
        backend=backend,
        device=device,
        loss=lambda name: partial(getattr(rotloss, f"{name}_loss"), backend=backend),
        tensor=lambda data, dtype=torch.float32: torch.tensor(data, dtype=dtype, device=device),
    )
