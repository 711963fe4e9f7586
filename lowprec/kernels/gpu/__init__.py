"""Triton kernels for CUDA and ROCm. Their modules import Triton, so each is imported only once `serves` is true."""

import functools
import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

from torch import Tensor

from lowprec.kernels.cpu.library import DTYPE_CODES
from lowprec.notices import notice_once
from lowprec.precision.kinds import kind_of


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


def serves(tensor: Tensor) -> bool:
    """Whether there are Triton kernels for this tensor's device and dtype."""
    return kind_of(tensor.device).triton and tensor.dtype in DTYPE_CODES and installed()
