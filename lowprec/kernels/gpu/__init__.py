"""Triton kernels for CUDA and ROCm. Their modules import Triton, so each is imported only once `serves` is true."""

import functools
import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch
from torch import Tensor

from lowprec.kernels.cpu.library import DTYPE_CODES
from lowprec.notices import notice_once
from lowprec.precision.facts import device_facts
from lowprec.precision.kinds import kind_of

_OLDEST_CAPABILITY = (7, 0)


def _headers() -> Path:
    """Where Triton looks for Python's. Debian's own scheme names a folder that has none."""
    return Path(sysconfig.get_path("include", sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")))


@functools.cache
def installed() -> bool:
    if importlib.util.find_spec("triton") is None:
        problem, remedy = "is not installed", "torch's GPU builds for Linux come with it"
    # Triton builds its launcher on first use, when the model has already loaded.
    elif not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        problem, remedy = "needs a C compiler", "Install gcc"
    elif not (_headers() / "Python.h").exists():
        problem, remedy = "needs Python's headers", "Install them: on Debian and Ubuntu, python3-dev"
    else:
        return True
    notice_once(f"Triton {problem}, so the GPU runs the slower plain-torch reference. {remedy}.")
    return False


@functools.cache
def _is_new_enough(device: torch.device) -> bool:
    facts = device_facts(device)
    if facts.vendor == "nvidia" and facts.capability < _OLDEST_CAPABILITY:
        notice_once(f"Triton needs compute capability 7.0, so the {facts.name} runs the slower plain-torch reference.")
        return False
    return True


def runs_on(device: torch.device) -> bool:
    return kind_of(device).triton and installed() and _is_new_enough(device)


def serves(tensor: Tensor) -> bool:
    """Whether there are Triton kernels for this tensor's device and dtype."""
    return tensor.dtype in DTYPE_CODES and runs_on(tensor.device)
