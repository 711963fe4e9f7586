"""Train a stock transformers encoder on packed texts. Its parameters and their names stay as they are."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lowprec.architectures.encoders import encoder_family
from lowprec.encoders.batch import PackedTexts
from lowprec.encoders.forward import ForwardPass
from lowprec.encoders.pooling import Pooling
from lowprec.kernels.random import draw_seed
from lowprec.nn.matrix import sparse_lookup
from lowprec.patching.accelerate import accelerate
from lowprec.patching.kinds import apply_each
from lowprec.patching.patch import Patch


def _parts(module: nn.Module, paths: dict[str, str]) -> dict[str, Any]:
    """Looked up on each pass, since LoRA may have replaced some."""
    found = {name: module.get_submodule(path) for name, path in paths.items()}
    return {name: part for name, part in found.items() if not isinstance(part, nn.Identity)}


def _layer_forward(layer: nn.Module, index: int, paths: dict[str, str], *args: Any, **kwargs: Any) -> Any:
    """The pass runs inside the layer's own call, so that hooks on it, such as FSDP's, run too."""
    if "packed" not in kwargs:
        return type(layer).forward(layer, *args, **kwargs)
    run = functools.partial(kwargs["packed"].layer, index, _parts(layer, paths))
    if kwargs["recompute"]:
        return checkpoint(run, *args, use_reentrant=False)
    return run(*args)


class PackedEncoder(nn.Module):
    """Gives the pooled embeddings of packed texts. `model` is an `AutoModel`, which still works as it did.

    With `sparse_gradient`, the token table's gradient on a CPU has only the rows that were used. DDP, FSDP and most
    of torch's optimizers do not take such a gradient.
    """

    def __init__(self, model: Any, pooling: Pooling, sparse_gradient: bool = False) -> None:
        super().__init__()
        self.family = encoder_family(model.config.model_type)
        self.spec, self.dropout = self.family.spec(model.config), self.family.dropout(model.config)
        self.model, self.pooling, self.sparse_gradient = model, pooling, sparse_gradient
        self._recomputes = False
        for index, layer in enumerate(self.layers):
            layer.forward = Patch(_layer_forward, layer, index, self.family.layer_modules)
        if getattr(model, "pooler", None) is not None:  # of BERT's next-sentence task, which embeddings do not use
            model.pooler.requires_grad_(False)
        accelerate(model)
        self.train(model.training)

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.model.get_submodule(self.family.layer_list))

    @property
    def token_table(self) -> Tensor:
        return self.model.get_submodule(self.family.modules["token_embd"]).weight

    def recompute_activations(self) -> None:
        """Keep only each layer's input, and compute the rest again in the backward pass."""
        self._recomputes = True

    def token_states(self, texts: PackedTexts, seed: int | None = None) -> Tensor:
        """The last layer's [tokens, width], in the model's dtype."""
        parts = _parts(self.model, self.family.modules)
        tokens, rates = parts["token_embd"], self.dropout if self.training else None
        if self.sparse_gradient and type(tokens) is nn.Embedding and tokens.weight.is_cpu:
            parts["token_embd"] = functools.partial(sparse_lookup, tokens.weight, padding=tokens.padding_idx)
        if seed is None:
            seed = draw_seed() if self.training else 0
        packed = ForwardPass(self.spec, texts, parts["token_embd_norm"].weight.device, rates, seed, apply_each)
        x = packed.embed(parts)
        for layer in self.layers:
            x = layer(x, packed=packed, recompute=self._recomputes and torch.is_grad_enabled())
        return packed.finish(parts, x)

    def forward(self, texts: PackedTexts, seed: int | None = None) -> Tensor:
        """fp32 [texts, width]. In training, one `seed` gives one dropout; by default torch's generator draws it."""
        return self.pooling(self.token_states(texts, seed), texts)
