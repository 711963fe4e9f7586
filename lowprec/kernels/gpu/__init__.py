"""Triton kernels for CUDA and ROCm. Their modules import Triton, so each is imported only once `serves` is true."""

import functools
import importlib.util
import os
import shutil

from torch import Tensor

from lowprec.kernels.cpu.library import DTYPE_CODES
from lowprec.notices import notice_once


@functools.cache
def installed() -> bool:
    if importlib.util.find_spec("triton") is None:
        notice_once("Triton is not installed, so the GPU runs the slower plain-torch reference. Install triton.")
        return False
    # Triton builds its launcher on first use.
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        notice_once("Triton needs a C compiler, so the GPU runs the slower plain-torch reference. Install gcc.")
        return False
    return True


def serves(tensor: Tensor) -> bool:
    """Whether there are Triton kernels for this tensor's device and dtype."""
    return tensor.is_cuda and tensor.dtype in DTYPE_CODES and installed()
