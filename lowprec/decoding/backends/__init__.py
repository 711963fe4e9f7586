"""The table of backends. docs/architecture.md says how to add one."""

from typing import Any

import torch

from lowprec.decoding.backends.base import Backend
from lowprec.decoding.backends.cpu import CpuBackend
from lowprec.decoding.backends.cuda_graph import CudaGraphBackend
from lowprec.decoding.backends.transformers import TransformersBackend
from lowprec.models import ModelSource
from lowprec.notices import notice_once

BACKENDS: tuple[type[Backend], ...] = (CpuBackend, CudaGraphBackend, TransformersBackend)  # fastest first


def load_for_decoding(source: ModelSource, device: torch.device, dtype: torch.dtype, format: str | None = None) -> Any:
    """The fastest form of the model that a `Decoder` takes. If that reads blocks, `format` rounds it as it loads."""
    suitable = [backend for backend in BACKENDS if backend.suits(device, dtype)]
    chosen = next(backend for backend in suitable if backend.covers(source))
    if chosen is not suitable[0]:
        notice_once("This model is not one that lowprec's own decoder covers, so transformers runs it, more slowly.")
    return chosen.load(source, device, dtype, format)


def as_backend(model: Any) -> Backend:
    """What `load_for_decoding` gave, or any transformers model."""
    return model if isinstance(model, Backend) else TransformersBackend(model)
