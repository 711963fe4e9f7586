"""Where a test runs: the reference, this CPU's kernels, Triton's interpreter or a GPU."""

import os

import pytest
import torch

from lowprec.kernels import dispatch, gpu
from lowprec.kernels.cpu.library import DTYPE_CODES

# Triton reads this when it is imported, so tests/gpu starts a process of its own for these cases.
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
BACKENDS = ["interpreter"] if INTERPRETING else ["reference", *dispatch.available_isas()[:1], "cuda"]


@pytest.fixture(params=BACKENDS)
def device(request, use_kernels, monkeypatch):
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")
        pytest.importorskip("triton")
        return torch.device("cuda", 0)
    if request.param == "interpreter":
        monkeypatch.setattr(gpu, "serves", lambda tensor: tensor.dtype in DTYPE_CODES)
    else:
        use_kernels(request.param)
    return torch.device("cpu")
