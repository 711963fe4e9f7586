"""The GPU path without a GPU. Triton's mode and the stand-in device are fixed at import, so each has a process."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs triton")]


def python(*arguments, **environment):
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | environment, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, *arguments], **options)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def test_the_kernels_cases_pass_under_the_interpreter():
    cases = ("tests/gpu/test_kernels.py", "tests/gpu/test_fused.py", "tests/gpu/test_encoder_kernels.py")
    cases += ("tests/sparse", "tests/graph", "-k", "interpreter")
    report = python("-m", "pytest", "-q", *cases, TRITON_INTERPRET="1", PYTEST_ADDOPTS="")
    assert " passed" in report and "skipped" not in report


def test_the_gpu_path_passes_on_the_stand_in():
    files = [f"tests/gpu/test_{name}.py" for name in ("stand_in", "waits", "recipes", "replay", "step", "encoders")]
    settings = {"TRITON_INTERPRET": "1", "LOWPREC_STAND_IN": "1", "PYTEST_ADDOPTS": ""}
    report = python("-m", "pytest", "-q", *files, "-k", "(cuda or mps) and not compile", **settings)
    assert " passed" in report and "skipped" not in report


def test_kernels_compile_for_nvidia_and_amd(request):
    cache = str(request.config.cache.mkdir("triton"))
    lines = python("-m", "tests.gpu.compile_kernels", TRITON_INTERPRET="0", TRITON_CACHE_DIR=cache).splitlines()
    assert len(set(lines)) == 10 * 20
