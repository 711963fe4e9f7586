"""The table of backends. docs/architecture.md says how to add one."""

import importlib
from collections.abc import Iterator
from typing import Any

import torch

from lowprec.decoding.backends.base import Backend
from lowprec.models.source import Source
from lowprec.notices import notice_once
from lowprec.precision import dtype_name, get_dtype
from lowprec.precision.dtype import instead_of_fp16

_TRIAL_TEXT = "The model reads this sentence once, as it loads."

# Fastest first, by file and class. Each is imported only if those before it did not serve.
BACKENDS = {"cpu": "CpuBackend", "cuda_graph": "CudaGraphBackend", "transformers": "TransformersBackend"}


def each_backend() -> Iterator[type[Backend]]:
    return (getattr(importlib.import_module(f"{__name__}.{file}"), name) for file, name in BACKENDS.items())


def load_for_decoding(source: Source, device: torch.device, dtype: torch.dtype, format: str | None = None) -> Backend:
    """The fastest form of the model that a `Decoder` takes. If that reads blocks, `format` rounds it as it loads.

    On a device for which `auto` means fp16, a model that overflows it moves to a wider dtype, as in training.
    """
    backend = _load(source, device, dtype, format)
    if dtype == torch.float16 == get_dtype("auto", device) and _overflows(backend, source):
        del backend
        wider = instead_of_fp16(device)
        notice_once(f"This model overflows fp16, so it runs in {dtype_name(wider)}.")
        return _load(source, device, wider, format)
    return backend


def _overflows(backend: Backend, source: Source) -> bool:
    sequence = backend.new()
    logits = backend.logits({sequence: source.tokenizer.encode(_TRIAL_TEXT)[: backend.context]})
    backend.free(sequence)
    return not logits.amax().isfinite()


def _load(source: Source, device: torch.device, dtype: torch.dtype, format: str | None) -> Backend:
    for backend in each_backend():
        if backend.suits(device, dtype):
            if backend.covers(source):
                return backend.load(source, device, dtype, format)
            notice_once("lowprec's own decoder does not cover this model, so transformers runs it, more slowly.")
    raise AssertionError("The last backend covers every model")


def as_backend(model: Any) -> Backend:
    """A backend as it is, or any transformers model as one."""
    if isinstance(model, Backend):
        return model
    from lowprec.decoding.backends.transformers import TransformersBackend

    return TransformersBackend(model)
