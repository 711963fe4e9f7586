"""Triton without a GPU. Whether it interprets or compiles is fixed at import, so each has its own process."""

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
    cases = ("tests/gpu/test_kernels.py", "tests/sparse", "tests/graph", "-k", "interpreter")
    report = python("-m", "pytest", "-q", *cases, TRITON_INTERPRET="1", PYTEST_ADDOPTS="")
    assert " passed" in report and "skipped" not in report


def test_kernels_compile_for_nvidia_and_amd(request):
    cache = str(request.config.cache.mkdir("triton"))
    lines = python("-m", "tests.gpu.compile_kernels", TRITON_INTERPRET="0", TRITON_CACHE_DIR=cache).splitlines()
    assert len(set(lines)) == 7 * 7
