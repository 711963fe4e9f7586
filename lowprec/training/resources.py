"""Predict a run's memory and disk space, and refuse one that will not fit before it loads anything."""

import dataclasses
import math
import shutil
from pathlib import Path

import psutil
import torch

from lowprec.compression.gptq.model import gptq_bytes
from lowprec.compression.gptq.windows import CALIBRATION_TOKENS
from lowprec.distributed.world import World
from lowprec.errors import ConfigError
from lowprec.kernels import gpu
from lowprec.models.memory import PROCESS_BYTES
from lowprec.nn.loss import logit_budgets
from lowprec.patching.int8 import gains_from_int8, packed_bytes
from lowprec.precision.kinds import kind_of, runtime_of
from lowprec.trainable.base import decoder_layers
from lowprec.trainable.blueprint import Blueprint
from lowprec.trainable.saving import shard_bytes
from lowprec.trainable.transforms import LoraConfig
from lowprec.training.optimizers import own_embedding, state_bytes_per_weight
from lowprec.training.passes import room_with_prefix, token_budget
from lowprec.training.qlora_base import takes_gptq
from lowprec.training.settings import TrainingConfig


@dataclasses.dataclass(frozen=True)
class Workload:
    longest_example: int
    largest_step: int  # in tokens
    trained_share: float
    objective_bytes: int = 0
    shared_prefix: int = 0  # in tokens


def packs_base_once(cfg: TrainingConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether frozen weights are kept rounded to int8. A run that is set to save memory rounds them at each use."""
    return cfg.compute_dtype == "int8" and not cfg.saves_memory and gains_from_int8(device, dtype)


class Footprint:
    def __init__(self, cfg: TrainingConfig, blueprint: Blueprint, device: torch.device, dtype: torch.dtype) -> None:
        self.cfg, self._blueprint, self._device, self._dtype = cfg, blueprint, device, dtype
        self._empty = blueprint.empty(dtype)
        parameters = list(self._empty.parameters())
        trained = [parameter.nbytes for parameter in parameters if parameter.requires_grad]
        self.weights, self.gradients = sum(parameter.nbytes for parameter in parameters), sum(trained)
        self._largest_gradient = max(trained)
        embedding = own_embedding(cfg, self._empty)
        rows, width = (0, 0) if embedding is None else embedding.shape
        others = self.gradients / dtype.itemsize - rows * width
        dimensions = {parameter.ndim for parameter in parameters if parameter.requires_grad}
        self.state = int(others * state_bytes_per_weight(cfg.optimizer, dtype, dimensions)) + 4 * rows

    def peak_memory(self, work: Workload) -> int:
        """The most that the process holds on a CPU, or its tensors take on a GPU."""
        cfg, size, text = self.cfg, self._dtype.itemsize, self._blueprint.source.config.get_text_config()
        budget = token_budget(self._device, cfg.max_tokens_per_pass, cfg.saves_memory)
        budget = max(room_with_prefix(budget, work.shared_prefix), work.longest_example)
        tokens = work.largest_step if cfg.optimizer_in_bwd else min(budget, work.largest_step)
        on_cpu, (chunk, part) = kind_of(self._device).is_cpu, logit_budgets(self._device)
        fused = on_cpu or gpu.runs_on(self._device)
        model = self._blueprint.source.size
        block = max(layer.kept_for_backward(fused) for layer in model.layers)
        if cfg.enable_activation_checkpointing:  # only each layer's input
            kept = size * tokens * len(model.layers) * model.width
        else:
            kept = size * tokens * model.kept_for_backward(fused)
        if cfg.train_layers and not self._blueprint.tokens:  # the layers below keep nothing
            kept = kept * cfg.train_layers // len(model.layers)
        if not on_cpu:
            scores = [layer.score_bytes(tokens, work.longest_example) for layer in model.layers]
            kept += max(scores) if cfg.enable_activation_checkpointing else sum(scores)
        logits = int(tokens * work.trained_share) * text.vocab_size
        if cfg.enable_activation_checkpointing and logits > chunk:
            logits = 4 * part
        # The peak comes at the loss, within a block's backward pass, or at the embedding, which has two gradients.
        passing = max(
            size * logits + max((4 if fused else 8) * min(logits, chunk), self._largest_gradient),
            2 * size * tokens * block + self._largest_gradient,
            2 * self._largest_gradient - kept,
        )
        held = self.weights + self.state + (0 if cfg.optimizer_in_bwd else self.gradients)
        if packs_base_once(cfg, self._device, self._dtype):
            held += packed_bytes(self._empty)
        if self._blueprint.qat_format:
            held += self.weights // size * 5 // 8
        return (
            held
            + max(work.objective_bytes + kept + passing, self._merging(), self._rounding())
            + (PROCESS_BYTES if on_cpu else 0)
        )

    @property
    def _keeps_base(self) -> bool:
        """Whether each adapter that is saved has the base's blocks with it."""
        method = self.cfg.lora.base_method if self.cfg.lora else None
        return bool(self._blueprint.blocks) or takes_gptq(self._blueprint, method)

    def _rounding(self) -> int:
        source, formats = self._blueprint.source, self._blueprint.formats
        has_its_base = self._blueprint.blocks or self.cfg.resume_from_checkpoint
        if has_its_base or not self._keeps_base:
            return 0
        return gptq_bytes(source, CALIBRATION_TOKENS, formats) - PROCESS_BYTES

    def _merging(self) -> int:
        """A shard of merged or decoded weights, and one layer's in fp32 before and after its update."""
        blueprint = self._blueprint
        if not blueprint.lora or self.cfg.save_adapter_weights_only:
            return 0
        merged = [math.prod(blueprint.source.layout.shapes[name]) for name in blueprint.adapted]
        names = {*blueprint.formats, *blueprint.adapted}
        made = [
            math.prod(shape) * self._dtype.itemsize for n, shape in blueprint.source.layout.shapes.items() if n in names
        ]
        return min(sum(made), max(shard_bytes(blueprint.source, self._dtype), *made)) + 8 * max(merged)

    def rank_memory(self, work: Workload) -> int:
        """`peak_memory`, for one of however many ranks there are."""
        alone, ranks, spread = self.peak_memory(work), World.from_environment().size, self.cfg.distributed
        if ranks == 1:
            return alone
        if spread.strategy == "ddp":  # its buckets, and int8's residual
            return alone + self.gradients * (2 if spread.wire_dtype == "int8" else 1)
        held = self.weights + self.state + (0 if self.cfg.optimizer_in_bwd else self.gradients)
        blocks = [sum(parameter.nbytes for parameter in block.parameters()) for block in decoder_layers(self._empty)]
        # The embeddings and two blocks are whole at a time, each beside its gradient or a buffer in transit.
        gathered = max(0, self.weights - sum(blocks)) + 2 * max(blocks, default=0)
        return alone - held + held // ranks + 2 * gathered

    def disk_bytes(self, checkpoints: int) -> int:
        """For the result and that many checkpoints."""
        model = self._blueprint.source.parameter_count * self._dtype.itemsize
        wrapper = self._blueprint.source.wrapper
        others = 2 * wrapper.other_parameters if wrapper else 0  # kept as they are stored, usually in 16 bits
        model += others
        checkpoint = self.gradients + self.state + (0 if self.cfg.lora else others)
        result = 0 if self.cfg.save_adapter_weights_only else model
        if self.cfg.lora:
            result += self.gradients  # the adapter
        if self.cfg.qat:
            result += model // 2  # the GGUF
        base = self.weights if self._keeps_base else 0
        return result + base + checkpoints * (checkpoint + base)


def available_memory(device: torch.device) -> int:
    if kind_of(device).own_memory:
        return runtime_of(device).mem_get_info(device)[0] + runtime_of(device).memory_reserved(device)
    available = psutil.virtual_memory().available + psutil.Process().memory_info().rss
    limit = Path("/sys/fs/cgroup/memory.max")  # a container's, which psutil does not see
    return min(available, int(text)) if limit.exists() and (text := limit.read_text().strip()).isdigit() else available


def _leaner(cfg: TrainingConfig, device: torch.device, dtype: torch.dtype) -> list[tuple[str, dict]]:
    """Settings that save memory, those that change the run least first."""
    steps: list[tuple[str, dict]] = []
    several = World.from_environment().size > 1
    if several and cfg.distributed.strategy == "ddp":
        sharded = dataclasses.replace(cfg.distributed, strategy="fsdp")
        steps.append(("distributed.strategy=fsdp", {"distributed": sharded}))
    smaller = min(1024, token_budget(device))
    if token_budget(device, cfg.max_tokens_per_pass, cfg.saves_memory) > smaller:
        steps.append((f"max_tokens_per_pass={smaller}", {"max_tokens_per_pass": smaller}))
    if not cfg.enable_activation_checkpointing:
        steps.append(("enable_activation_checkpointing=true", {"enable_activation_checkpointing": True}))
    if cfg.optimizer._component_ is None and cfg.optimizer.state_bits != 8 and not cfg.lora:
        steps.append(("optimizer.state_bits=8", {"optimizer": dataclasses.replace(cfg.optimizer, state_bits=8)}))
    plain = cfg.gradient_accumulation_steps == 1 and cfg.clip_grad_norm is None and cfg.optimizer._component_ is None
    if plain and dtype != torch.float16 and not cfg.optimizer_in_bwd and not cfg.lora:
        steps.append(("optimizer_in_bwd=true", {"optimizer_in_bwd": True}))
    return steps


def settings_that_fit(
    cfg: TrainingConfig, blueprint: Blueprint, device: torch.device, dtype: torch.dtype, work: Workload, room: int
) -> str:
    """Advice for a run that needs more than `room` bytes."""
    lora = cfg.lora or LoraConfig()
    routes = [("", cfg.lora)]
    if not cfg.qat:
        routes += [] if cfg.lora else [(f"lora.rank={lora.rank}", lora)]
        if not lora.base_format and "lora.base_format" not in blueprint.trainable.unsupported:
            routes.append(("lora.base_format=q4_0", dataclasses.replace(lora, base_format="q4_0")))
        word, leanest = routes[-1]
        if leanest and leanest.base_method:  # GPTQ can need more than the training does
            routes.append((f"{word} lora.base_method=rtn".strip(), dataclasses.replace(leanest, base_method=None)))
    for word, section in routes:
        words, lean = [word] if word else [], dataclasses.replace(cfg, lora=section)
        plan = Blueprint(blueprint.source, section, train_layers=cfg.train_layers) if word else blueprint
        for more, changes in [("", {}), *_leaner(lean, device, dtype)]:
            words, lean = [*words, more] if more else words, dataclasses.replace(lean, **changes)
            if words and (need := Footprint(lean, plan, device, dtype).rank_memory(work)) <= room:
                return f"It would fit, in {need / 1e9:.1f} GB, with: {' '.join(words)}"
    return "Lower dataset.max_seq_len and max_tokens_per_pass, or use a smaller model."


def require_disk(folder: Path, needed: int) -> None:
    folder = folder.absolute()
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    reused = sum(path.stat().st_size for path in (folder / "checkpoints").rglob("*") if path.is_file())
    if needed > free + reused:
        raise ConfigError(
            f"This run writes {needed / 1e9:.2f} GB, and {free / 1e9:.2f} GB is free at {folder}. Free some space, "
            "choose another output_dir, or lower keep_last_n_checkpoints."
        )
