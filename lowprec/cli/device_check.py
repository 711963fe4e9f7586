"""`tune doctor --check`: run each probe on a device, and print how far it is from the CPU's result in fp32."""

import math
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor

from lowprec.cli.device_probes import PROBES, Bench, Probe
from lowprec.errors import RunError
from lowprec.precision import dtype_name, dtype_support, get_dtype
from lowprec.precision.device import computing_on

_CPU = torch.device("cpu")
_ERROR_CHARACTERS = 300


def _distance(results: list[Tensor], expected: list[Tensor]) -> float:
    """The largest of the results' errors, each as a share of its size. NaN if any is."""
    pairs = zip((each.detach().cpu().double() for each in results), expected, strict=True)
    return float(
        torch.stack([(ours - theirs.detach()).norm() / theirs.detach().norm() for ours, theirs in pairs]).max()
    )


def _verdict(probe: Probe, bench: Bench) -> str:
    try:
        reference = Bench(_CPU, torch.float32 if probe.roundings else bench.dtype, bench.dtype, bench.folder)
        expected = probe.run(reference)
        distance = _distance(probe.run(bench), expected)
    except Exception as error:  # whatever a device raises belongs in the report, and the other probes still run
        return f"FAILED  {type(error).__name__}: {' '.join(str(error).split()):.{_ERROR_CHARACTERS}}"
    limit = probe.roundings * torch.finfo(bench.dtype).eps / 2
    return f"{'ok' if distance <= limit else 'FAILED':6}  error {distance:.1e}, limit {limit:.1e}"


def check_device(device: torch.device) -> None:
    """Raises RunError after the report if any probe failed."""
    halves = [dtype for dtype in (torch.bfloat16, torch.float16) if dtype_support(dtype, device).level != "unsupported"]
    failures, width = 0, max(len(name) for name in PROBES)
    with tempfile.TemporaryDirectory() as folder, computing_on(device), torch.random.fork_rng(devices=[]):
        for dtype in halves or [get_dtype("fp32", device)]:
            print(f"\n{device} in {dtype_name(dtype)}, against the CPU in fp32:")
            for name, probe in PROBES.items():
                print(f"  {name:{width}}  ", end="", flush=True)  # first, in case it hangs or crashes
                began = time.perf_counter()
                verdict = _verdict(probe, Bench(device, dtype, dtype, Path(folder)))
                print(f"{verdict}  ({math.ceil(time.perf_counter() - began)} s)", flush=True)
                if verdict.startswith("FAILED"):
                    failures += 1
    if failures:
        raise RunError(f"{failures} check(s) failed on {device}. Use another device, and report the lines above.")
    print(f"\nEvery check passed on {device}.")
