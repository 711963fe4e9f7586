"""A QLoRA base that GPTQ rounds: so near the original that the adapter has little rounding to repair."""

import torch

from lowprec.architectures import SUPPORTED
from lowprec.compression.gptq.model import round_layers
from lowprec.compression.gptq.windows import CALIBRATION_TOKENS, drawn_windows
from lowprec.data import Examples
from lowprec.distributed.world import World
from lowprec.errors import ConfigError
from lowprec.notices import notice
from lowprec.trainable.blueprint import Blueprint


def _is_rounded_already(blueprint: Blueprint) -> bool:
    adapter = blueprint.continued
    return bool(blueprint.source.stored_formats or (adapter and adapter.formats == blueprint.formats))


def takes_gptq(blueprint: Blueprint, method: str | None) -> bool:
    """Whether a new run with this `lora.base_method` rounds its base with GPTQ."""
    if not (method and blueprint.formats) or blueprint.blocks or _is_rounded_already(blueprint):
        return False
    is_worth_it = blueprint.base_format != "q8_0"  # which leaves next to nothing to repair
    return method == "gptq" or (is_worth_it and blueprint.source.spec is not None)


def wants_gptq(blueprint: Blueprint) -> bool:
    """As `takes_gptq`, for the run itself. Where GPTQ was asked for and cannot be used, it says so."""
    method, source = blueprint.lora.base_method if blueprint.lora else None, blueprint.source
    if method == "gptq" and not blueprint.blocks:
        if _is_rounded_already(blueprint):
            notice("lora.base_method is not used, since the base of this model is rounded already.")
        elif source.spec is None:
            raise ConfigError(
                f"lora.base_method=gptq does not know {source.name}. Remove it. It supports: {SUPPORTED}."
            )
    return takes_gptq(blueprint, method)


def round_base(blueprint: Blueprint, examples: Examples, device: torch.device, world: World) -> None:
    """Give `blueprint` its blocks, fitted on the training data. One rank rounds, so that all have the same."""
    blocks = {}
    if world.is_main:
        windows = drawn_windows(blueprint.source, examples, CALIBRATION_TOKENS)
        notice(f"Rounding the base to {blueprint.base_format} with gptq, on {windows.numel():,} tokens of the data.")
        rounded = round_layers(blueprint.source, blueprint.formats, windows, device)
        blocks = {name: each.data.to("cpu", copy=True) for name, each in rounded}
    blueprint.blocks = world.broadcast(blocks)
