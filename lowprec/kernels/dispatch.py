"""Choose the CPU kernel set, and register ops with torch."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from lowprec.errors import ConfigError
from lowprec.kernels import gpu
from lowprec.kernels.cpu.build import library_name
from lowprec.kernels.cpu.library import DTYPE_CODES, Library
from lowprec.kernels.cpu.selfcheck import agrees
from lowprec.notices import notice_once
from lowprec.precision.facts import cpu_features
from lowprec.precision.kinds import kind_of

LIBRARIES = Path(__file__).parent / "cpu"
_AVX2 = {"avx2", "fma3", "f16c"}
# Fastest first, each with the CPU features it needs.
ISAS = {
    "avx512": _AVX2 | {"avx512_f", "avx512_bw", "avx512_dq", "avx512_vl"},
    "avx2": _AVX2,
    "neon": {"neon"},
    "portable": set(),
}
# The feature with which a set multiplies and adds integers in one instruction.
_DOT_PRODUCTS = {"avx512": "avx512_vnni", "avx2": "avx_vnni", "neon": "dot"}


def _load(isa: str) -> Library:
    return Library(isa, LIBRARIES / library_name(isa), vnni=_DOT_PRODUCTS.get(isa) in cpu_features())


def _load_or_tell(isa: str, instead: str) -> Library | None:
    try:
        return _load(isa)
    except OSError as error:  # such as a compiler's runtime library that is not on this machine
        notice_once(f"The {isa} kernels failed to load, so lowprec uses {instead}. Reinstall it. ({error})")
        return None


def available_isas() -> list[str]:
    """The kernel sets that are installed and that this CPU can run, fastest first."""
    features = cpu_features()
    return [isa for isa, needs in ISAS.items() if needs <= features and (LIBRARIES / library_name(isa)).exists()]


def _forced(isa: str) -> Library | None:
    if isa == "reference":
        return None
    if isa not in available_isas():
        if isa not in ISAS:
            cause = "is not a kernel set"
        elif missing := sorted(ISAS[isa] - cpu_features()):
            cause = f"needs {', '.join(missing)}, which this CPU lacks"
        else:
            cause = "was not compiled when lowprec was installed"
        choices = ", ".join([*available_isas(), "reference"])
        raise ConfigError(f"LOWPREC_ISA={isa} {cause}. Unset it, or use one of: {choices}.")
    try:
        return _load(isa)
    except OSError as error:
        raise ConfigError(f"LOWPREC_ISA={isa} failed to load ({error}). Unset it, or reinstall lowprec.") from None


@functools.cache
def active_library() -> Library | None:
    """The CPU kernels of this process, or None for the reference path."""
    if forced := os.environ.get("LOWPREC_ISA", "").strip().lower():
        return _forced(forced)
    isas = available_isas()
    if "portable" not in isas:
        notice_once(
            "lowprec was installed without its compiled CPU kernels, so it uses the slower plain-torch reference. "
            "To build them, install a C++ compiler (gcc or clang) and reinstall lowprec."
        )
        return None
    if (portable := _load_or_tell("portable", "the slower plain-torch reference")) is None:
        return None
    for isa in isas[:-1]:
        if (library := _load_or_tell(isa, "a slower set")) is None:
            continue
        if agrees(library, portable):
            return library
        notice_once(f"The {isa} kernels disagree with the portable ones on this CPU, so a slower set is used.")
    return portable


def library_for(tensor: Tensor) -> Library | None:
    """The library that has kernels for this tensor's device and dtype, if any."""
    return active_library() if tensor.is_cpu and tensor.dtype in DTYPE_CODES else None


def has_kernels(tensor: Tensor) -> bool:
    """Whether the CPU's library or Triton serves this tensor."""
    return library_for(tensor) is not None or gpu.serves(tensor)


def kernel_set(device: torch.device) -> str:
    """The name of the kernels that run on `device`."""
    if not kind_of(device).is_cpu:
        return "triton" if gpu.runs_on(device) else f"reference (plain torch on {device.type})"
    library = active_library()
    return library.name if library else "reference (plain torch)"


_OPS = torch.library.Library("lowprec", "DEF")
_Function = TypeVar("_Function", bound=Callable[..., Any])


def op(fake: Callable[..., Any], mutates: tuple[str, ...] = ()) -> Callable[[_Function], _Function]:
    """Make a function a torch op, so that torch.compile and profilers see through it.

    `fake` gives the outputs' shapes. `define` and `impl` cost less a call than `custom_op` does.
    """

    def register(function: _Function) -> _Function:
        name = function.__name__.lstrip("_")
        _OPS.define(name + torch.library.infer_schema(function, mutates_args=mutates))
        _OPS.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"lowprec::{name}", fake, lib=_OPS)
        return cast(_Function, getattr(torch.ops.lowprec, name).default)

    return register


def require(condition: bool, message: str) -> None:
    """Arguments are checked here, in Python, before any pointer crosses."""
    if not condition:
        raise ValueError(message)


def require_alike(what: str, first: Tensor, *others: Tensor) -> None:
    for other in others:
        if other.dtype != first.dtype or other.device != first.device:
            raise ValueError(
                f"{what} needs one dtype and device, but got {first.dtype} on {first.device} "
                f"and {other.dtype} on {other.device}"
            )


def wide(x: Tensor) -> Tensor:
    """`x` in the dtype that references compute in: fp32, or fp64 if it is that already."""
    return x if x.dtype == torch.float64 else x.float()
