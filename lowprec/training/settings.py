"""The keys of a training run, and the rules among them."""

import math
from dataclasses import dataclass, field
from typing import Any

from lowprec.config import RecipeConfig
from lowprec.config.schema import setting
from lowprec.distributed.wire import WIRE_DTYPES
from lowprec.errors import ConfigError
from lowprec.formats import FORMATS, parse_format
from lowprec.labels.calibration import USUAL_PRECISION, check_precision
from lowprec.precision.dtype import parse_compute_dtype
from lowprec.scoring.scorer import ScoringConfig
from lowprec.trainable.transforms import LoraConfig
from lowprec.training.objectives.table import ObjectiveSections


def choose(key: str, value: str, choices: tuple[str, ...]) -> str:
    """`value` in the spelling of `choices`, whatever its letter case."""
    if (name := value.strip().lower()) not in choices:
        raise ConfigError(f"{key} must be one of {', '.join(choices)}, not {value!r}.")
    return name


@dataclass
class OptimizerConfig:
    """A key left at None takes the optimizer's own default."""

    lr: float = setting(5e-5, "The learning rate", common=True)
    betas: list[float] | None = setting(None, "AdamW's decay rates")
    eps: float | None = setting(None, "AdamW's epsilon")
    weight_decay: float | None = setting(None, "Decoupled weight decay")
    rounding: str | None = setting(None, "How 16-bit weights are updated: stochastic, kahan or nearest")
    state_bits: int | None = setting(None, "8, 16 or 32 bits for the optimizer's state")
    _component_: str | None = setting(None, "Any torch optimizer, which gets the keys beside it")
    options: dict[str, Any] = field(default_factory=dict, metadata={"open": True})

    def __post_init__(self) -> None:
        self.rounding = self.rounding and self.rounding.strip().lower()


@dataclass
class EmbeddingOptimizerConfig:
    """Trains the token embedding, and a head that is tied to it, in place of `optimizer`."""

    name: str = setting("rowwise_adagrad", "The sparse optimizer")
    lr: float = setting(1e-3, "Its learning rate")

    def __post_init__(self) -> None:
        self.name = choose("embedding_optimizer.name", self.name, ("rowwise_adagrad",))
        if not 0 <= self.lr < math.inf:
            raise ConfigError(f"embedding_optimizer.lr must be a finite number, at least 0, not {self.lr}.")


@dataclass
class SchedulerConfig:
    name: str = setting("cosine", "cosine, linear or constant")
    num_warmup_steps: int = setting(0, "Steps over which the learning rate rises")

    def __post_init__(self) -> None:
        self.name = choose("lr_scheduler.name", self.name, ("cosine", "linear", "constant"))
        if self.num_warmup_steps < 0:
            raise ConfigError(f"lr_scheduler.num_warmup_steps must be at least 0, not {self.num_warmup_steps}.")

    def factor(self, step: int, steps: int) -> float:
        """The share of the learning rate at `step`, counted from 1. No step gets none."""
        if step <= self.num_warmup_steps:
            return step / (self.num_warmup_steps + 1)
        progress = (step - 1 - self.num_warmup_steps) / (steps - self.num_warmup_steps)
        return {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1.0}[self.name]


@dataclass
class QatConfig:
    format: str = setting("q4_0", "The format whose rounding is trained through")

    def __post_init__(self) -> None:
        self.format = parse_format(self.format, FORMATS)


@dataclass
class DistributedConfig:
    """Has no effect on one process."""

    strategy: str = setting("ddp", "ddp copies the model to each rank; fsdp shards it")
    wire_dtype: str | None = setting(None, "How gradients are sent; by default in the run's dtype")

    def __post_init__(self) -> None:
        self.strategy = choose("distributed.strategy", self.strategy, ("ddp", "fsdp"))
        if self.wire_dtype is not None:
            self.wire_dtype = choose("distributed.wire_dtype", self.wire_dtype, tuple(WIRE_DTYPES))


@dataclass
class TrainingConfig(ScoringConfig, ObjectiveSections, RecipeConfig):
    """The keys of a training run, but for its data. docs/finetune.md describes them."""

    epochs: int | None = setting(None, "Passes over the data: 1, or as many as max_steps takes", common=True)
    max_steps: int | None = setting(None, "Stop after so many steps", common=True)
    max_steps_per_epoch: int | None = setting(None, "End each epoch after so many steps")
    batch_size: int = setting(4, "Examples in a step, on each rank", common=True)
    gradient_accumulation_steps: int = setting(1, "Multiplies batch_size")
    max_tokens_per_pass: int | None = setting(None, "Tokens in one forward pass, which bounds memory")
    share_prefixes: bool = setting(True, "Compute once the tokens with which several examples begin")
    shuffle: bool = setting(True, "Take a new order each epoch")
    clip_grad_norm: float | None = setting(None, "The largest gradient norm")
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    embedding_optimizer: EmbeddingOptimizerConfig | None = setting(None, "A sparse optimizer for the token embedding")
    lr_scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    lora: LoraConfig | None = setting(None, "Train an adapter, and freeze the model")
    train_layers: int | None = setting(None, "Train or adapt only the last so many layers")
    save_adapter_weights_only: bool = setting(False, "Do not write the merged model")
    qat: QatConfig | None = setting(None, "Quantization-aware training")
    enable_activation_checkpointing: bool = setting(False, "Recompute activations, to save memory")
    optimizer_in_bwd: bool = setting(False, "Update during the backward pass, to save memory")
    compute_dtype: str = setting("auto", "int8 multiplies in 8 bits, which is faster on a CPU with VNNI or sdot")
    compile: bool = setting(False, "Run torch.compile on each block")
    save_every_n_steps: int | None = setting(None, "Steps between checkpoints")
    save_every_n_minutes: float | None = setting(15.0, "Minutes between checkpoints")
    keep_last_n_checkpoints: int = setting(2, "How many checkpoints to keep")
    resume_from_checkpoint: bool | str = setting(
        False, "true continues the run in output_dir; or a checkpoint's path", common=True
    )
    run_val_every_n_steps: int | None = setting(None, "Steps between validations")
    log_every_n_steps: int = setting(1, "Steps between lines to metric_logger")
    metric_logger: str | None = setting(None, "tensorboard or wandb")
    distributed: DistributedConfig = field(default_factory=DistributedConfig)
    keep_best: bool = setting(False, "Save the model of the best validation")
    patience: int | None = setting(None, "Stop after so many validations with no gain")
    target_precision: float = setting(USUAL_PRECISION, "For labels: the precision of the answers that need no review")
    folds: int | None = setting(None, "A classifier's folds of cross-validation: 2 to 5 by the data's size; 0 for none")

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in _POSITIVE:
            if (value := getattr(self, key)) is not None and not value > 0:
                raise ConfigError(f"{key} must be above 0, not {value}.")
        self.compute_dtype = parse_compute_dtype(self.compute_dtype)
        check_precision(self.target_precision)
        if self.folds is not None and (self.folds < 0 or self.folds == 1):
            raise ConfigError(f"folds must be at least 2, or 0 for none, not {self.folds}.")
        if self.keep_last_n_checkpoints < 0:
            raise ConfigError(f"keep_last_n_checkpoints must be at least 0, not {self.keep_last_n_checkpoints}.")
        if self.metric_logger is not None:
            self.metric_logger = choose("metric_logger", self.metric_logger, ("tensorboard", "wandb"))
        if self.lora and self.qat:
            raise ConfigError("lora and qat are both set. For LoRA on quantized weights, use lora.base_format alone.")
        if (self.lora or self.train_layers) and self.embedding_optimizer:
            raise ConfigError("embedding_optimizer has nothing to train: lora and train_layers freeze the embedding.")
        if self.save_adapter_weights_only and not self.lora:
            raise ConfigError("save_adapter_weights_only needs an adapter. Use --config lora, or set lora.rank.")
        if self.optimizer_in_bwd:
            self._check_in_backward()

    @property
    def saves_memory(self) -> bool:
        """Whether a setting gives up speed for memory. The run then does so elsewhere too."""
        has_lean_state = self.optimizer_in_bwd or self.optimizer.state_bits == 8
        has_lean_weights = self.distributed.strategy == "fsdp" or bool(self.lora and self.lora.base_format)
        return self.enable_activation_checkpointing or has_lean_state or has_lean_weights

    def _check_in_backward(self) -> None:
        conflicts = {
            "gradient_accumulation_steps, since no gradient is kept to add to": self.gradient_accumulation_steps > 1,
            "clip_grad_norm, since the norm is known only after the last update": self.clip_grad_norm is not None,
            "optimizer._component_, since it steps lowprec's own AdamW": self.optimizer._component_ is not None,
        }
        for reason, present in conflicts.items():
            if present:
                raise ConfigError(f"optimizer_in_bwd cannot be used with {reason}. Remove one of the two.")


_POSITIVE = (
    *(
        "train_layers",
        "epochs",
        "max_steps",
        "max_steps_per_epoch",
        "batch_size",
        "gradient_accumulation_steps",
        "max_tokens_per_pass",
    ),
    *("clip_grad_norm", "save_every_n_steps", "save_every_n_minutes", "run_val_every_n_steps", "log_every_n_steps"),
    "patience",
)
