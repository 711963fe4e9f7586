"""`tune doctor`: what this machine can run."""

import platform
from importlib import metadata

import torch

import lowprec
from lowprec.kernels import kernel_set
from lowprec.kernels.threads import usable_threads
from lowprec.precision.device import device_count
from lowprec.precision.facts import device_facts
from lowprec.precision.kinds import DEVICE_KINDS, kind_of


def doctor() -> None:
    print(f"lowprec {lowprec.__version__}, Python {platform.python_version()}, {platform.system()}")
    print(f"torch {torch.__version__}, transformers {metadata.version('transformers')}")
    accelerators = [f"{kind}:{index}" for kind in DEVICE_KINDS if kind != "cpu" for index in range(device_count(kind))]
    for device in map(lowprec.get_device, ["cpu", *accelerators]):
        threads = f", {usable_threads()} thread(s)" if kind_of(device).is_cpu else ""
        print(f"\n{device}: {device_facts(device).name}{threads}")
        print(f"  kernels  {kernel_set(device)}")
        for dtype in ("bf16", "fp16", "fp32", "int8"):
            support = lowprec.dtype_support(dtype, device)
            print(f"  {dtype}     {support.level}: {support.reason}")
    print(f"\ndevice=auto is {lowprec.get_device()}.")
    if (decoder := lowprec.get_device(decoding=True)) != lowprec.get_device():
        print(f"For generate and serve it is {decoder}.")
    if platform.system() == "Windows" and not accelerators:
        print("PyPI's torch for Windows has no CUDA. For a GPU, install the build from pytorch.org.")
