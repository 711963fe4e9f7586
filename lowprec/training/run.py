"""A training run that has passed every check and not yet loaded its weights."""

import functools
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lowprec.data import Examples
from lowprec.errors import ConfigError, RunError
from lowprec.kernels import kernel_set
from lowprec.models import ModelSource
from lowprec.models.assemble import Blueprint, blocks_of
from lowprec.models.causal_lm import CausalLM
from lowprec.models.gguf import check_exportable
from lowprec.notices import notice
from lowprec.precision import dtype_name, dtype_support
from lowprec.training.checkpoints import find_checkpoint
from lowprec.training.identity import identify, require_same
from lowprec.training.loggers import require_logger
from lowprec.training.plan import Plan, pack, token_budget
from lowprec.training.resources import Footprint, Workload, available_memory, require_disk, settings_that_fit
from lowprec.training.settings import TrainingConfig


class Run:
    """Making one raises ConfigError for anything that would stop the run and can be known without weights.

    `system` is the system prompt for the Modelfile that QAT writes.
    """

    def __init__(
        self,
        cfg: TrainingConfig,
        source: ModelSource,
        examples: Examples,
        validation: Examples | None,
        device: torch.device,
        dtype: torch.dtype,
        system: str | None = None,
    ) -> None:
        self.cfg, self.source, self.examples, self.validation = cfg, source, examples, validation
        self.device, self.dtype, self.system = device, dtype, system
        kernel_set(device)
        require_logger(cfg.metric_logger)
        if cfg.qat:
            check_exportable(source, system)
        self.blueprint = Blueprint(source, cfg.lora, cfg.qat.format if cfg.qat else None)
        self.checkpoint = find_checkpoint(cfg.resume_from_checkpoint, cfg.output_dir)
        if self.checkpoint and self._may_leave_fp16 and self.checkpoint.state["identity"]["dtype"] != "fp16":
            self.dtype = self._instead_of_fp16()
        self._check_settings()
        self.plan = Plan(cfg, len(examples), cfg.batch_size * cfg.gradient_accumulation_steps)
        self.budget = token_budget(device, cfg.max_tokens_per_pass)
        if self.checkpoint:
            require_same(self.identity, self.checkpoint.state["identity"], self.checkpoint.path)
            if (done := self.checkpoint.state["step"]) > self.plan.steps:
                raise ConfigError(
                    f"{self.checkpoint.path} is at step {done} of {self.plan.steps}. Raise epochs or max_steps."
                )
        self.peak_memory = self._check_resources()

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        return identify(self.cfg, self.source, self.examples, self.dtype)

    def facts(self) -> dict[str, Any]:
        """What `tune validate` prints."""
        return {
            "parameters": self.source.parameter_count,
            "steps": self.plan.steps,
            "peak_memory_bytes": self.peak_memory,
        }

    def _check_settings(self) -> None:
        cfg, theirs = self.cfg, self.cfg.optimizer._component_
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            raise ConfigError("finetune runs in one process. Remove --nproc_per_node.")
        if cfg.optimizer_in_bwd and self.dtype == torch.float16:
            raise ConfigError(
                "optimizer_in_bwd cannot be used with fp16, since an overflowing step must be skipped whole. "
                "Use dtype=bf16, or remove it."
            )
        if cfg.enable_activation_checkpointing and not self.blueprint.can_recompute:
            raise ConfigError("transformers has no activation checkpointing for this model. Remove that setting.")
        if cfg.run_val_every_n_steps and self.validation is None:
            raise ConfigError("run_val_every_n_steps needs held-out data. Set dataset_val.source or val_fraction.")
        if theirs and theirs.startswith("torch.") and self.dtype != torch.float32:
            notice(f"{theirs} rounds to nearest, which drops small 16-bit updates; dtype=fp32 keeps them.")

    def _check_resources(self) -> int:
        cfg, lengths = self.cfg, self.examples.lengths
        steps = [
            lengths[self.plan.indices(step + 1)]
            for step in range(min(self.plan.steps, self.plan.steps_per_epoch, 10_000))
        ]
        share = float(self.examples.trained.sum(dtype=np.int64) / lengths.sum(dtype=np.int64))
        work = Workload(max(int(step.max()) for step in steps), max(int(step.sum()) for step in steps), share)
        footprint = Footprint(cfg, self.blueprint, self.device, self.dtype)
        need, room = footprint.peak_memory(work), available_memory(self.device)
        if need > room:
            advice = settings_that_fit(cfg, self.blueprint, self.device, self.dtype, work, room)
            raise ConfigError(
                f"This run needs about {need / 1e9:.1f} GB, and {self.device} has {room / 1e9:.1f} GB free. {advice}"
            )
        # A new checkpoint is written before an old one goes.
        checkpoints = cfg.keep_last_n_checkpoints and cfg.keep_last_n_checkpoints + 1
        require_disk(Path(cfg.output_dir or "runs").expanduser(), footprint.disk_bytes(checkpoints))
        return need

    @property
    def _may_leave_fp16(self) -> bool:
        return self.dtype == torch.float16 and self.cfg.dtype.strip().lower() == "auto"

    def _instead_of_fp16(self) -> torch.dtype:
        return torch.float32 if dtype_support("bf16", self.device).level == "unsupported" else torch.bfloat16

    def load_model(self) -> CausalLM:
        """The model, transformed as the config asks, with the checkpoint's weights when resuming."""
        cfg, checkpoint = self.cfg, self.checkpoint.path if self.checkpoint else None
        model = self.blueprint.build(self.device, self.dtype, cfg.seed, checkpoint)
        if self.dtype == torch.float16 and self._overflows(model):
            if not self._may_leave_fp16:
                raise RunError("This model's forward pass overflows fp16. Use dtype=bf16 or dtype=fp32.")
            del model
            self.dtype = self._instead_of_fp16()
            self.__dict__.pop("identity", None)
            notice(f"This model's forward pass overflows fp16, so dtype=auto trains it in {dtype_name(self.dtype)}.")
            return self.load_model()
        if cfg.enable_activation_checkpointing:
            model.model.gradient_checkpointing_enable({"use_reentrant": False})
        if cfg.compile:
            for block in blocks_of(model.model):
                block.compile(dynamic=True)
        if self.blueprint.grids:
            self._report_unquantized()
        return model

    @torch.no_grad()
    def _overflows(self, model: CausalLM) -> bool:
        return not math.isfinite(model(pack(model, self.examples, [int(self.plan.indices(1)[0])])))

    def _report_unquantized(self) -> None:
        shapes = self.source.layout.shapes
        left = sum(math.prod(shape) for name, shape in shapes.items() if name not in self.blueprint.grids)
        if (share := left / self.source.parameter_count) >= 0.01:
            notice(
                f"{share:.0%} of the weights are outside linear layers or not whole blocks wide, and stay unquantized."
            )
