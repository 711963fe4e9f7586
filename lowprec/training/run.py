"""A training run that has passed every check and not yet loaded its weights."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lowprec.config import open_output
from lowprec.config.output import Output
from lowprec.data import Examples
from lowprec.data.questions import Seen
from lowprec.distributed.fsdp import shard
from lowprec.distributed.wire import WIRE_DTYPES
from lowprec.distributed.world import SharedError, World
from lowprec.errors import ConfigError, RunError, is_out_of_memory
from lowprec.export.files import check_exportable
from lowprec.kernels import gpu, kernel_set
from lowprec.models.source import ModelSource
from lowprec.notices import notice
from lowprec.patching.accelerate import compile_layer
from lowprec.patching.int8 import gains_from_int8, use_int8
from lowprec.precision import dtype_name
from lowprec.precision.dtype import instead_of_fp16
from lowprec.precision.kinds import kind_of
from lowprec.scoring.scorer import BaseScorer
from lowprec.trainable.base import Trainable
from lowprec.trainable.blueprint import Blueprint
from lowprec.trainable.prefixes import common_opening
from lowprec.training.answering import ANSWERING
from lowprec.training.checkpoints import find_checkpoint
from lowprec.training.datasets import TrainingData
from lowprec.training.identity import (
    GIVEN_OBJECTIVE,
    identify,
    identify_best,
    identify_objective,
    require_agreement,
    require_same,
)
from lowprec.training.live_decoding import LiveDecoding
from lowprec.training.loggers import require_logger
from lowprec.training.objectives.base import Objective, Setup
from lowprec.training.objectives.table import DEFAULT_OBJECTIVES, objective_of, require_kind, section_that_is_on
from lowprec.training.passes import token_budget
from lowprec.training.plan import Plan
from lowprec.training.qlora_base import round_base, wants_gptq
from lowprec.training.resources import (
    Footprint,
    Workload,
    available_memory,
    packs_base_once,
    require_disk,
    settings_that_fit,
)
from lowprec.training.settings import TrainingConfig
from lowprec.training_info.history import new_questions
from lowprec.training_info.info import TrainingInfo

_SHARDS_BYTES_FROM = "2.12"  # before it, FSDP makes every parameter require a gradient
_SAMPLED_STEPS = 10_000  # the estimate of memory looks at no more steps than these
_CORRECTIONS_SCORED = 200
_SHARE_WORTH_A_NOTICE = 0.01  # of the weights, left unquantized


class Run:
    """Making one raises ConfigError for anything that would stop the run and can be known without weights.

    An `embedded` run is one stage of another recipe, which has estimated the memory itself: it has one process, and
    writes nothing.
    """

    def __init__(
        self,
        cfg: TrainingConfig,
        source: ModelSource,
        data: TrainingData,
        device: torch.device,
        dtype: torch.dtype,
        *,
        embedded: bool = False,
    ) -> None:
        examples, validation = data.examples, data.validation
        self.cfg, self.source, self.examples, self.validation = cfg, source, examples, validation
        self.device, self.dtype, self._embedded = device, dtype, embedded
        self.default_objective = DEFAULT_OBJECTIVES[source.kind]()
        self.objective = objective_of(cfg, source.kind)
        self.world = World() if embedded else World.from_environment()
        self.strategy = cfg.distributed.strategy if self.world.size > 1 else None
        self.budget = token_budget(device, cfg.max_tokens_per_pass, cfg.saves_memory)
        kernel_set(device)
        require_logger(cfg.metric_logger)
        for name, rows in (("The training data", examples), ("The validation data", validation or ())):
            source.check_tokens((example.input_ids for example in rows), name)
        if cfg.qat:
            check_exportable(source, data.info.system)
        self.corrections: Examples | None = None  # rows that the starting model learned with another answer
        self._all_held_out = validation
        self.seen_before = source.training_info.run.seen or Seen()
        self.earlier_calibration = source.training_info.calibration if data.keeps_labels else None
        scorer = None if embedded else self._remember(data.info)
        self.blueprint = Blueprint(source, cfg.lora, cfg.qat.format if cfg.qat else None, cfg.train_layers)
        self.checkpoint = find_checkpoint(cfg.resume_from_checkpoint, cfg.output_dir)
        if self.checkpoint and self._may_leave_fp16 and self.checkpoint.state["identity"]["dtype"] != "fp16":
            self.dtype = instead_of_fp16(self.device)
        self._check_settings()
        self._rounds_base = not self.checkpoint and wants_gptq(self.blueprint)
        self._decoding = LiveDecoding(self.blueprint, device, self.dtype, self.strategy == "fsdp")
        self.answering = ANSWERING[type(scorer)](scorer, self._decoding, self.budget) if scorer else None
        self.answering_corrections = None
        if scorer and self.corrections:
            sample = self.corrections.subset(range(min(len(self.corrections), _CORRECTIONS_SCORED)))
            corrected = cfg.scorer(source, sample, cfg.seed)
            self.answering_corrections = ANSWERING[type(corrected)](corrected, self._decoding, self.budget)

        self._identity: dict[str, Any] | None = None
        section = section_that_is_on(cfg)
        self._adopt(self.objective, section)
        # If the checkpoint's objective was given to `train`, then only `train` can tell whether this run has it.
        if not (self.checkpoint and GIVEN_OBJECTIVE in self.checkpoint.state["identity"] and section is None):
            self._check_checkpoint()
        self.peak_memory = 0 if embedded else self._check_resources()

    def _remember(self, info: TrainingInfo) -> BaseScorer | None:
        """Replace what the source remembers of an earlier run, and make the scorer, which reads the new labels."""
        source = self.source
        base = Path(source.name).expanduser()
        base_model = str(base.resolve()) if self.cfg.lora and base.exists() else None
        record = dataclasses.replace(info.run, seen=self._note_rows(), base_model=base_model)
        source.training_info = dataclasses.replace(info, run=record)
        by_folds = self._all_held_out is None and self.objective.cross_validates
        scored = self.examples if by_folds else self._all_held_out
        scorer = self.cfg.scorer(source, scored and scored.firsts(), self.cfg.seed)
        if scorer:
            built_in = [metric.name for metric in scorer.metrics if metric.is_built_in]
            source.training_info = dataclasses.replace(source.training_info, metric=built_in)
        return None if by_folds else scorer

    def _note_rows(self) -> Seen:
        """What the result will have learned. Finds the corrections, and keeps the validation loss to new questions."""
        before, rows = self.seen_before, self.examples.firsts()
        is_corrected = before.is_corrected_by(rows.questions, rows.expected)
        if self.objective.form.is_supervised and is_corrected.any():
            self.corrections = rows.divide(is_corrected)[1]
            notice(f"{len(self.corrections):,} row(s) are taken as corrections of what the starting model learned.")
        seen = before.after(rows.questions, rows.expected, self.validation.questions if self.validation else None)
        if self.validation:
            self.validation = new_questions(self.validation, seen)
        return seen

    @property
    def setup(self) -> Setup:
        """What the objective is told of this run."""
        return Setup(
            self.source,
            self.examples,
            self.validation,
            self.device,
            self.dtype,
            self.cfg.seed,
            self.world,
            self.budget,
            self._steps,
            self._untrained_model,
            self._decoding,
            is_resumed=self.checkpoint is not None,
        )

    def _steps(self) -> Iterator[np.ndarray]:
        return map(self.plan.indices, range(1, self.plan.steps + 1))

    def _untrained_model(self) -> Trainable:
        model = self.blueprint.build(self.device, self.dtype, self.cfg.seed).requires_grad_(False)
        model.shares_prefixes &= self.cfg.share_prefixes
        return model

    @property
    def identity(self) -> dict[str, Any]:
        """What must be the same for this run to continue a checkpoint, as plain values by dotted key."""
        if self._identity is None:  # it reads every weight, so it is kept
            self._identity = identify(self.cfg, self.source, self.examples, self.dtype)
            if self.checkpoint:  # so that later checkpoints are split as the first was
                self._identity["split_version"] = self.checkpoint.state["identity"].get("split_version", 1)
            if self.cfg.keep_best and self._all_held_out:
                self._identity |= identify_best(self._all_held_out, self.answering.scorer if self.answering else None)
            if self._objective_key:
                self._identity |= identify_objective(self._objective_key, self.objective)
        return self._identity

    def settle_objective(self, given: Objective | None) -> None:
        """Take the objective that `train` was given, if any, and make the checks that had to wait for it."""
        replaces = given is not None and given is not self.objective
        if given is not None and replaces:
            if self._objective_key not in (None, GIVEN_OBJECTIVE):
                raise ConfigError(f"This recipe has its own objective, so {self._objective_key} cannot be set.")
            require_kind(given, self.source.kind, type(given).__name__)
            self._adopt(given, None if type(given) is type(self.default_objective) else GIVEN_OBJECTIVE)
        if self._embedded:
            return
        identity = self.identity  # taken now, before the objective has started or the model's files can change
        if replaces:
            require_agreement(self.world.gather(identity))
        if replaces or not self._checkpoint_is_checked:
            self._check_checkpoint()

    def _adopt(self, objective: Objective, key: str | None) -> None:
        """`key` is where the identity has the objective. Plain fine-tuning has none, as in the first checkpoints."""
        self.objective, self._objective_key = objective, key
        self._identity = None
        self._checkpoint_is_checked = False
        size = objective.kept_together
        for examples in (self.examples, self.validation):
            if examples is not None and len(examples) % size:
                raise ConfigError(f"This objective takes examples in groups of {size}, and there are {len(examples)}.")
        if self.cfg.lora and self.cfg.lora.dropout and not objective.dropout:
            notice(f"lora.dropout is not used: {key} compares with fixed predictions, and dropout would be noise.")
        objective.check(self.setup)
        saved = self.checkpoint.state if self.checkpoint else {}
        self.plan = Plan(self.cfg, len(self.examples), saved.get("examples_per_step", self._asked_step_size), size)

    @property
    def _asked_step_size(self) -> int:
        """How many examples the config puts in a step, over all ranks."""
        groups = self.cfg.batch_size * self.cfg.gradient_accumulation_steps * self.world.size
        return groups * self.objective.kept_together

    def _check_checkpoint(self) -> None:
        self._checkpoint_is_checked = True
        if self.checkpoint is None:
            return
        path, saved = self.checkpoint.path, self.checkpoint.state
        kept, asked = self.plan.examples_per_step, self._asked_step_size
        for change in require_same(self.identity, saved["identity"], path, same_step_size=kept == asked):
            notice(f"Since the checkpoint, {change}.")
        if kept != asked:
            notice(f"The number of ranks has changed. A step stays at the checkpoint's {kept} examples, not {asked}.")
        if saved["step"] > self.plan.steps:
            raise ConfigError(f"{path} is at step {saved['step']} of {self.plan.steps}. Raise epochs or max_steps.")

    @property
    def wire_dtype(self) -> torch.dtype:
        return WIRE_DTYPES[name] if (name := self.cfg.distributed.wire_dtype) else self.dtype

    @contextlib.contextmanager
    def start(self, recipe: str) -> Iterator[Output]:
        """Connect the ranks, if there are several, and claim the output folder, which rank 0 writes."""
        world, resume = self.world, bool(self.cfg.resume_from_checkpoint)
        identity = self.identity  # which fetches every model, a teacher too, before anything is overwritten
        with world.connected(self.device), contextlib.ExitStack() as stack:
            if self.strategy:
                shared = {"steps": self.plan.steps, "checkpoint": self.checkpoint and self.checkpoint.state["step"]}
                shared |= {"distributed": self.cfg.distributed, "max_tokens_per_pass": self.budget}
                shared |= {"share_prefixes": self.cfg.share_prefixes}
                # Replicas keep the same bits only if they update with the same kernels.
                shared |= {"kernels": kernel_set(self.device)} if self.strategy == "ddp" else {}
                require_agreement(world.gather(identity | shared))
            claim = open_output(self.cfg, recipe, resume=resume, models=[self.source])
            output = world.broadcast(stack.enter_context(claim) if world.is_main else None)
            if self.strategy == "fsdp" and world.any(not (output.path / "recipe.yaml").exists())[0]:
                raise ConfigError(
                    f"With fsdp every rank writes to {output.path}. Put output_dir on a shared file system."
                )
            try:
                yield output
            except RuntimeError as error:
                if isinstance(error, RunError) or not is_out_of_memory(error):
                    raise
                # The estimate was too low, or something else took the memory: ask for a clear margin below it.
                room = min(available_memory(self.device), self.peak_memory) * 3 // 4
                advice = settings_that_fit(self.cfg, self.blueprint, self.device, self.dtype, self._workload(), room)
                raise RunError(f"{self.device} ran out of memory. Any checkpoint is kept. {advice}") from error

    def facts(self) -> dict[str, Any]:
        """What `tune validate` prints."""
        return {
            "parameters": self.source.parameter_count,
            "steps": self.plan.steps,
            "peak_memory_bytes": self.peak_memory,
        }

    def _check_settings(self) -> None:
        cfg, theirs = self.cfg, self.cfg.optimizer._component_
        if self.strategy:
            self._check_strategy()
        if cfg.optimizer_in_bwd and self.dtype == torch.float16:
            raise ConfigError(
                "optimizer_in_bwd cannot be used with fp16, since an overflowing step must be skipped whole. "
                "Use dtype=bf16, or remove it."
            )
        if cfg.enable_activation_checkpointing and not self.blueprint.can_recompute:
            raise ConfigError("transformers has no activation checkpointing for this model. Remove that setting.")
        if cfg.compute_dtype == "int8":
            gains_from_int8(self.device, self.dtype)  # says so before the weights are read
        if cfg.compile and kind_of(self.device).triton and not gpu.runs_on(self.device):
            raise ConfigError("compile=true needs a working Triton on this GPU. Remove that setting.")
        for key in ("run_val_every_n_steps", "keep_best", "patience"):
            if getattr(cfg, key) and self.validation is None:
                raise ConfigError(f"{key} needs held-out data. Set dataset_val.source or val_fraction.")
        if theirs and theirs.startswith("torch.") and self.dtype != torch.float32:
            notice(f"{theirs} rounds to nearest, which drops small 16-bit updates; dtype=fp32 keeps them.")

    def _check_strategy(self) -> None:
        kind = kind_of(self.device)
        if not kind.collectives:
            raise ConfigError(f"Several ranks cannot share {self.device}. Use one process, or device=cpu.")
        if "nccl" in kind.collectives and not torch.distributed.is_nccl_available():
            raise ConfigError("Several GPUs need NCCL, which this torch lacks. On Windows, use WSL or one process.")
        if kind.own_memory and ":" in self.cfg.device and self.world.local_size > 1:
            raise ConfigError(f"device={self.cfg.device} would put every rank on one GPU. Use device=cuda.")
        if self.strategy == "ddp" and self.cfg.optimizer_in_bwd:
            raise ConfigError(
                "optimizer_in_bwd would update each replica before its gradients are summed. "
                "Use distributed.strategy=fsdp, or remove it."
            )
        if self.strategy == "fsdp":
            parameters = list(self.blueprint.empty(self.dtype).parameters())
            if any(p.ndim == 0 or (p.requires_grad and p.dtype != self.dtype) for p in parameters):
                raise ConfigError(
                    "FSDP cannot shard this model, which has scalar weights or trains some in fp32. "
                    "Use distributed.strategy=ddp."
                )
            if torch.__version__ < _SHARDS_BYTES_FROM and not all(p.is_floating_point() for p in parameters):
                raise ConfigError(
                    f"FSDP cannot shard a quantized base before torch {_SHARDS_BYTES_FROM}, and this is "
                    f"{torch.__version__}. Upgrade torch, or use distributed.strategy=ddp."
                )

    def _workload(self) -> Workload:
        copies, added = self.objective.growth()
        unread = 0 if self.objective.form.trains_answers else self.examples.trained  # the reference answers
        lengths = self.examples.lengths - unread + added
        count = min(self.plan.steps, self.plan.steps_per_epoch, _SAMPLED_STEPS)
        steps = [lengths[self.plan.indices(step)] for step in range(1, count + 1)]
        longest_group = max(int(step.reshape(-1, self.objective.kept_together).sum(1).max()) for step in steps)
        largest_step = copies * max(int(step.sum()) for step in steps)
        # Groups are dealt to the rank that has least, so none gets more than its even share and one group.
        largest_share = min(largest_step, largest_step // self.world.size + longest_group)
        prefix = self._usual_prefix()
        computed = lengths.sum(dtype=np.int64) - prefix * (len(lengths) - len(lengths) / len(steps[0]))
        trained_share = 1.0 if added else float(self.examples.trained.sum(dtype=np.int64) / max(1, computed))
        extra = self.objective.extra_memory(self.setup) + (self.answering.memory_bytes if self.answering else 0)
        return Workload(longest_group, largest_share, trained_share, extra, prefix)

    def _usual_prefix(self) -> int:
        """The tokens that the examples of a step share, going by the first step."""
        first = [self.examples[index].input_ids.numpy() for index in self.plan.indices(1)]
        shares = self.cfg.share_prefixes and kind_of(self.device).tree_attention and len(first) > 1
        return min(len(common_opening(first)), int(self.examples.lengths.min())) if shares else 0

    def _check_resources(self) -> int:
        cfg, work = self.cfg, self._workload()
        footprint = Footprint(cfg, self.blueprint, self.device, self.dtype)
        need, room = footprint.rank_memory(work), available_memory(self.device)
        room //= 1 if kind_of(self.device).own_memory else self.world.local_size
        if need > room:
            advice = settings_that_fit(cfg, self.blueprint, self.device, self.dtype, work, room)
            each = ", for each rank" if self.strategy else ""
            raise ConfigError(
                f"This run needs about {need / 1e9:.1f} GB, and {self.device} has {room / 1e9:.1f} GB free{each}. "
                + advice
            )
        # A new checkpoint is written before an old one goes.
        checkpoints = cfg.keep_last_n_checkpoints and cfg.keep_last_n_checkpoints + 1
        best = footprint.gradients * (checkpoints + 1) if cfg.keep_best else 0
        require_disk(Path(cfg.output_dir or "runs").expanduser(), footprint.disk_bytes(checkpoints) + best)
        return need

    @property
    def _may_leave_fp16(self) -> bool:
        return self.dtype == torch.float16 and self.cfg.dtype.strip().lower() == "auto"

    def load_model(self) -> Trainable:
        """The model, transformed as the config asks, with the checkpoint's weights when resuming."""
        cfg, checkpoint = self.cfg, self.checkpoint.path if self.checkpoint else None
        used = (token for example in self.examples for token in example.input_ids.tolist())
        self.blueprint.settle(used, checkpoint)
        if self._rounds_base and not self.blueprint.blocks:
            round_base(self.blueprint, self.examples, self.device, self.world)
        model = self.blueprint.build(
            self.device, self.dtype, cfg.seed, checkpoint, self._shard if self.strategy == "fsdp" else None
        )
        if self.dtype == torch.float16 and self.world.any(self._overflows(model))[0]:
            if not self._may_leave_fp16:
                raise SharedError("This model's forward pass overflows fp16. Use dtype=bf16 or dtype=fp32.")
            del model
            self.dtype = instead_of_fp16(self.device)
            self._identity = None
            self._decoding.dtype = self.dtype
            notice(f"This model's forward pass overflows fp16, so dtype=auto trains it in {dtype_name(self.dtype)}.")
            return self.load_model()
        if cfg.compute_dtype == "int8":
            use_int8(model, packs_base_once(cfg, self.device, self.dtype))
        if cfg.enable_activation_checkpointing:
            model.recompute_activations()
        if cfg.compile:
            for block in model.blocks:
                compile_layer(block, self.device)
        if self.blueprint.formats:
            self._report_unquantized()
        return model

    def _shard(self, model: Trainable) -> None:
        shard(model, model.blocks, self.device, self.wire_dtype)

    def trial_loss(self, model: Trainable, index: int) -> torch.Tensor:
        """One example's usual loss, which shows whether the model runs, whatever the objective."""
        return model(model.pack(self.examples, [index]), self.default_objective.loss)

    @torch.no_grad()
    def _overflows(self, model: Trainable) -> bool:
        return not math.isfinite(self.trial_loss(model, int(self.plan.indices(1)[0])))

    def _report_unquantized(self) -> None:
        shapes = self.source.layout.shapes
        left = sum(math.prod(shape) for name, shape in shapes.items() if name not in self.blueprint.formats)
        if (share := left / self.source.parameter_count) >= _SHARE_WORTH_A_NOTICE:
            reason = "outside linear layers or not whole blocks wide"
            if self.source.block_formats:
                reason = "not in blocks that lowprec multiplies as they are"
            notice(f"{share:.0%} of the weights are {reason}, and stay unquantized.")
