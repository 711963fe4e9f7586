"""`lora.base_method=gptq`: a QLoRA base so near the original that the adapter has little rounding to repair."""

import torch

from lowprec.architectures import SUPPORTED
from lowprec.calibration.layers import round_layers
from lowprec.calibration.windows import CALIBRATION_TOKENS, drawn_windows
from lowprec.data import Examples
from lowprec.distributed.world import World
from lowprec.errors import ConfigError
from lowprec.models.assemble import Blueprint
from lowprec.notices import notice


def wants_gptq(blueprint: Blueprint) -> bool:
    """Whether a new run has a base to round with GPTQ. A model that it cannot go through is refused."""
    if not (blueprint.lora and blueprint.lora.base_method):
        return False
    source, adapter = blueprint.source, blueprint.continued
    if blueprint.blocks:
        return False
    if source.stored_formats or (adapter and adapter.formats == blueprint.formats):
        notice("lora.base_method is not used, since the base of this model is rounded already.")
        return False
    if source.spec is None:
        raise ConfigError(f"lora.base_method=gptq does not know {source.name}. Remove it. It supports: {SUPPORTED}.")
    return True


def round_base(blueprint: Blueprint, examples: Examples, device: torch.device, world: World) -> None:
    """Give `blueprint` its blocks, fitted on the training data. One rank rounds, so that all have the same."""
    blocks = {}
    if world.is_main:
        windows = drawn_windows(blueprint.source, examples, CALIBRATION_TOKENS)
        notice(f"Rounding the base to {blueprint.base_format} with gptq, on {windows.numel():,} tokens of the data.")
        rounded = round_layers(blueprint.source, blueprint.formats, windows, device)
        blocks = {name: each.data.to("cpu", copy=True) for name, each in rounded}
    blueprint.blocks = world.broadcast(blocks)
