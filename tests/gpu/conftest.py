"""Where the tests of this folder run: on a real accelerator, or in a process that has the stand-in for one."""

import os

import pytest
import torch

from lowprec import get_device
from lowprec.kernels import gpu
from lowprec.precision.device import device_count
from tests.graph.backends import device  # noqa: F401
from tests.training.conftest import data, finetune, models  # noqa: F401

STANDING_IN = os.environ.get("LOWPREC_STAND_IN") == "1"  # test_processes.py starts such a process
collect_ignore = [] if STANDING_IN else ["test_waits.py", "test_stand_in.py"]


@pytest.fixture(autouse=STANDING_IN)
def nothing_was_refused():
    from tests.gpu.stand_in import state

    yield
    assert not state.refusals


def _accelerator(kind, monkeypatch):
    if STANDING_IN:
        from tests.gpu import stand_in

        monkeypatch.setattr(gpu, "installed", lambda: False)  # its interpreter is slow, so a test asks for `triton`
        return stand_in.act_as(kind, monkeypatch)
    if not device_count(kind):
        pytest.skip("needs a GPU")
    return get_device(kind)


@pytest.fixture(params=["cuda", "mps"])
def accelerator(request, monkeypatch):
    return _accelerator(request.param, monkeypatch)


@pytest.fixture(params=["mps"] if STANDING_IN else ["cuda", "mps"])
def either(request, monkeypatch):
    """For what takes the same path on both, the stand-in needs only its stricter mode."""
    return _accelerator(request.param, monkeypatch)


@pytest.fixture(params=["cuda"])
def card(request, monkeypatch):
    return _accelerator(request.param, monkeypatch)


@pytest.fixture(params=["mps"])
def mac(request, monkeypatch):
    return _accelerator(request.param, monkeypatch)


@pytest.fixture
def triton(card, monkeypatch):
    if STANDING_IN:
        monkeypatch.setattr(gpu, "installed", lambda: True)
        for size in ("blocks._DECODED_RUNS", "matvec._ROWS"):  # the interpreter's time goes by the number of programs
            monkeypatch.setattr(f"lowprec.kernels.gpu.{size}", 1024)


@pytest.fixture(params=["cuda"] if STANDING_IN else ["cpu", "cuda"])
def place(request, monkeypatch):
    """For what the CPU can run too."""
    return torch.device("cpu") if request.param == "cpu" else _accelerator(request.param, monkeypatch)
