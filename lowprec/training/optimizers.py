"""Build the optimizer that a config asks for."""

import importlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lowprec.errors import ConfigError
from lowprec.optim import AdamW, RowwiseAdagrad
from lowprec.training.settings import OptimizerConfig, TrainingConfig


def _component(path: str) -> type[torch.optim.Optimizer]:
    module, _, name = path.rpartition(".")
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise ConfigError(f"Cannot import optimizer._component_={path} ({error}). Try torch.optim.AdamW.") from None
    if not (isinstance(found, type) and issubclass(found, torch.optim.Optimizer)):
        raise ConfigError(f"optimizer._component_={path} is not a torch optimizer. Try torch.optim.AdamW.")
    return found


def build_optimizer(cfg: OptimizerConfig, parameters: Iterable[Tensor], seed: int) -> torch.optim.Optimizer:
    given: dict[str, Any] = {key: getattr(cfg, key) for key in ("lr", "eps", "weight_decay", "rounding", "state_bits")}
    given["betas"] = None if cfg.betas is None else tuple(cfg.betas)
    given = {key: value for key, value in given.items() if value is not None} | cfg.options
    kind = AdamW if cfg._component_ is None else _component(cfg._component_)
    try:
        return kind(parameters, **({"seed": seed} | given if kind is AdamW else given))
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(f"optimizer: {error}. Correct that key, or use another optimizer.") from None


def own_embedding(cfg: TrainingConfig, model: Any) -> Tensor | None:
    """The weight of a transformers model that `embedding_optimizer` trains, if that is set."""
    if cfg.embedding_optimizer is None:
        return None
    trained = [weight for weight in model.get_input_embeddings().parameters() if weight.requires_grad]
    if len(trained) != 1 or trained[0].ndim != 2:
        raise ConfigError("This model's token embedding is not one trained table. Remove embedding_optimizer.")
    return trained[0]


def build_optimizers(
    cfg: TrainingConfig, parameters: Iterable[Tensor], embedding: Tensor | None
) -> list[torch.optim.Optimizer]:
    """The main optimizer, then the embedding's if it has its own."""
    optimizers = [build_optimizer(cfg.optimizer, [p for p in parameters if p is not embedding], cfg.seed)]
    if cfg.embedding_optimizer and embedding is not None:
        # Another seed, or it would share its random bits with the main optimizer's first parameter.
        optimizers.append(RowwiseAdagrad([embedding], cfg.embedding_optimizer.lr, seed=~cfg.seed))
    return optimizers


def state_bytes_per_weight(cfg: OptimizerConfig, dtype: torch.dtype, dimensions: Iterable[int] = ()) -> float:
    """Measured by stepping a small matrix, which also shows that the settings work before any model is loaded.

    Tensors of these other numbers of `dimensions` are stepped beside it, since some optimizers take only matrices.
    """
    shapes = [(128, 128), *((4,) * count for count in dimensions)]
    weight, *_ = weights = [torch.nn.Parameter(torch.ones(shape, dtype=dtype)) for shape in shapes]
    for each in weights:
        each.grad = torch.ones_like(each)
    optimizer = build_optimizer(cfg, weights, 0)
    try:
        optimizer.step()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(f"optimizer: {type(optimizer).__name__} cannot step here ({error}). Use another.") from None
    return sum(value.nbytes for value in optimizer.state[weight].values() if isinstance(value, Tensor)) / weight.numel()
