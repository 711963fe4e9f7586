"""Resolve a config's device name against the hardware that is present."""

import contextlib
import os
from collections.abc import Iterator

import torch

from lowprec.errors import ConfigError
from lowprec.precision.kinds import DEVICE_KINDS, kind_of, runtime_of

_REDUCTIONS = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")


def device_count(kind: str) -> int:
    runtime = runtime_of(kind)
    return runtime.device_count() if runtime.is_available() else 0


def get_device(name: str | torch.device | None = None, *, decoding: bool = False) -> torch.device:
    """The named device or, for None and `auto`, an accelerator at index `LOCAL_RANK`, else the CPU.

    For `decoding` alone, `auto` is a Mac's CPU. A device that is absent is an error, never the CPU.
    """
    text = "auto" if name is None else str(name).strip().lower()
    if text == "auto":
        suited = (kind for kind, traits in DEVICE_KINDS.items() if not (decoding and traits.decodes_on_cpu))
        text = next(filter(device_count, suited))
    kind, colon, index = text.partition(":")
    if kind not in (*DEVICE_KINDS, "rocm") or (colon and not index.isdecimal()):
        raise ConfigError(f"Unknown device {text!r}. Use auto, cpu, cuda, rocm, mps, or an index as in cuda:1.")
    if kind == "cpu":
        return torch.device("cpu")
    if kind == "rocm":
        if torch.version.hip is None:
            raise ConfigError(
                f"device=rocm needs a ROCm build of torch, and this is {torch.__version__}. "
                "Install one, or use device=cpu."
            )
        kind = "cuda"
    count = device_count(kind)
    if count == 0:
        raise ConfigError(
            f"device={text} is not available: torch {torch.__version__} finds no such device here. "
            "Use device=cpu, or see `tune doctor`."
        )
    position = int(index or os.environ.get("LOCAL_RANK", "0"))
    if position >= count:
        origin = f"device={text}" if index else f"LOCAL_RANK={position}"
        raise ConfigError(f"{origin} names a device that is absent: this machine has {kind}:0 to {kind}:{count - 1}.")
    return torch.device(kind, position)


@contextlib.contextmanager
def computing_on(device: torch.device) -> Iterator[None]:
    """Within this, a card is torch's current one and has the settings that lowprec relies on."""
    if kind_of(device).interface != "cuda":
        yield
        return
    settings = torch.backends.cuda
    with runtime_of(device).device(device), contextlib.ExitStack() as undo:
        for name in _REDUCTIONS:  # with which cuBLAS may add up a product's parts in 16 bits
            undo.callback(setattr, settings.matmul, name, getattr(settings.matmul, name))
            setattr(settings.matmul, name, False)
        undo.callback(settings.enable_cudnn_sdp, settings.cudnn_sdp_enabled())
        settings.enable_cudnn_sdp(False)  # its attention takes about a second to plan for each new shape
        yield
