"""Choose the form of a model that decodes fastest on a device."""

from typing import Any

import torch

from lowprec.decoding.backends.cpu import NativeModel
from lowprec.decoding.backends.cuda_graph import ReplayedModel
from lowprec.decoding.backends.transformers import longrope_switch
from lowprec.errors import ConfigError
from lowprec.gguf.metadata import describe_config
from lowprec.kernels import gpu
from lowprec.kernels.dispatch import active_library
from lowprec.models.assemble import Blueprint
from lowprec.models.load import load_model
from lowprec.models.source import ModelSource
from lowprec.notices import notice_once
from lowprec.patching import attention
from lowprec.patching.accelerate import accelerate

_SLOWER = "This model is not one that the native decoder covers, so transformers runs it, more slowly."


def _covered(source: ModelSource) -> bool:
    """What llama.cpp can compute is what our decoders can."""
    try:
        describe_config(source.config)
    except ConfigError:
        return False
    return True


def load_for_gpu(source: ModelSource, device: torch.device, dtype: torch.dtype, format: str | None = None) -> Any:
    """Multiplies straight from a GGUF's blocks, and replays a graph where the model allows one."""
    blueprint = Blueprint(source)
    if dtype.itemsize == 2 and gpu.installed():  # the reference would decode every matrix for every token
        blueprint.keep_blocks(format)
    model = blueprint.fill(accelerate(blueprint.empty(dtype)), device).requires_grad_(False)
    if longrope_switch(model.config) or model.config._attn_implementation != attention.NAME:
        notice_once(_SLOWER)
        return model
    return ReplayedModel(model, dtype)


def load_for_decoding(source: ModelSource, device: torch.device, dtype: torch.dtype, format: str | None = None) -> Any:
    """The fastest form of the model that a `Decoder` takes. If that reads blocks, `format` rounds it as it loads."""
    library = active_library() if device.type == "cpu" and dtype.itemsize == 2 else None
    if library and _covered(source):
        return NativeModel(source, library, dtype, format)
    if device.type == "cuda" and _covered(source):
        return load_for_gpu(source, device, dtype, format)
    if library or device.type == "cuda":
        notice_once(_SLOWER)
    return accelerate(load_model(source, device, dtype))
