"""A model's modules without its weights."""

import contextlib
import copy
import dataclasses
import functools
import re
import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM

from lowprec.architectures.base import Inexpressible
from lowprec.formats.plan import Outline, Quantizable, plan_formats
from lowprec.models.family import family_of, values_of
from lowprec.models.quirks import OTHER_PARTS, is_delicate, token_tables
from lowprec.nn.experts import STACKS
from lowprec.patching.experts import is_experts
from lowprec.patching.kinds import embedding_scale, is_linear, is_transposed, matrix_of

BUILDING = threading.RLock()  # transformers changes torch's default dtype while it builds a model


def _to_meta(builder: int, module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    # One that is there already is being tied, and must keep its identity. The hook also sees other threads' modules.
    stays = parameter.is_meta or threading.get_ident() != builder
    return parameter if stays else nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def build_skeleton(config: Any, dtype: torch.dtype, trust_remote_code: bool = False, kind: Any = None) -> Any:
    """The model with its parameters on the meta device and its buffers real, so rotary frequencies stay fp32.

    `kind` is its class, where `AutoModelForCausalLM` is not to choose.
    """
    automatic = functools.partial(AutoModelForCausalLM.from_config, trust_remote_code=trust_remote_code)
    build = kind._from_config if kind else automatic
    # Naming the attention keeps a config.json from choosing a kernel to download; SDPA would drop a soft cap.
    attention = "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None
    to_meta = functools.partial(_to_meta, threading.get_ident())
    with BUILDING, register_module_parameter_registration_hook(to_meta), torch.random.fork_rng(devices=[]):
        model = build(copy.deepcopy(config), dtype=dtype, attn_implementation=attention, experts_implementation=None)
    for name in OTHER_PARTS.get(config.model_type, ()) if not model.is_remote_code() else ():
        owner, _, part = name.rpartition(".")
        setattr(model.get_submodule(owner), part, None)
    wide = [*(model._keep_in_fp32_modules_strict or ())]
    if dtype == torch.float16:
        wide += model._keep_in_fp32_modules or ()
    for name, parameter in model.named_parameters():
        if dtype.itemsize < 4 and any(re.search(pattern.replace("*", ".*"), name) for pattern in wide):
            parameter.data = parameter.data.float()
    return model.eval()


class Layout:
    """The tensors that a model stores. Tied ones go by their first name."""

    def __init__(self, model: Any) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.aliases: dict[str, list[str]] = {}
        first: dict[int, str] = {}
        for alias, tensor in model.state_dict(keep_vars=True).items():
            name = first.setdefault(id(tensor), alias)
            self.shapes[name] = tuple(tensor.shape)
            self.aliases.setdefault(name, []).append(alias)
        # Matrices that are stored [inputs, outputs], as GPT-2's are.
        self.transposed = {f"{name}.weight" for name, module in model.named_modules() if is_transposed(module)}
        self.matrices = _as_in_gguf(_quantizable(model, self.aliases), model.config)
        self._outline = _outline(model)
        embedding = model.get_input_embeddings()
        self.embedding = next((f"{name}.weight" for name, module in model.named_modules() if module is embedding), "")
        self.parameter_count = sum(parameter.numel() for parameter in model.parameters())

    def by_output(self, name: str, tensor: Tensor) -> Tensor:
        """A view of the model's tensor with a row for each output, as blocks have it. Experts lie one above another."""
        if name in self.transposed:
            return tensor.T
        return tensor.flatten(0, 1) if tensor.ndim == 3 else tensor

    def as_stored(self, name: str, rows: Tensor) -> Tensor:
        """The reverse of `by_output`."""
        return rows.T if name in self.transposed else rows.reshape(self.shapes[name])

    def shape_by_output(self, name: str) -> tuple[int, ...]:
        """As a GGUF file has it, where experts keep an axis of their own and a convolution's taps have none."""
        shape = self.shapes[name]
        if name in self.transposed:
            return shape[::-1]
        return (shape[0], shape[2]) if len(shape) == 3 and shape[1] == 1 else shape

    def is_quantizable(self, name: str) -> bool:
        return name in self.matrices

    def plan(self, format: str) -> dict[str, str]:
        """The format that each tensor takes in a model of `format`."""
        return plan_formats(self.shapes, self.matrices, format, self._outline)


def _quantizable(model: Any, aliases: dict[str, list[str]]) -> dict[str, Quantizable]:
    tables, head = token_tables(model), model.get_output_embeddings()
    readers: dict[str, Quantizable] = {}
    for name, module in model.named_modules():
        if is_experts(module):
            readers |= {f"{name}.{stack}": Quantizable(getattr(module, stack).shape[-1]) for stack in STACKS}
        elif (is_linear(module) and not is_delicate(name)) or (
            module in tables and embedding_scale(module) is not None
        ):
            readers[f"{name}.weight"] = Quantizable(matrix_of(module).data.shape[1], module in tables or module is head)
    # Every layer that shares a tied weight must read blocks.
    return {name: readers[name] for name, users in aliases.items() if all(user in readers for user in users)}


def _as_in_gguf(matrices: dict[str, Quantizable], config: Any) -> dict[str, Quantizable]:
    """`matrices` with their places in a GGUF file, if the model can be one."""
    if family := family_of(config):
        with contextlib.suppress(Inexpressible):
            values, keys = values_of(family, config), {name: family.tensor_name(name) for name in matrices}
            return {
                name: dataclasses.replace(matrices[name], key=key, moved=family.columns_moved(key, values))
                for name, key in keys.items()
            }
    return matrices


def _outline(model: Any) -> Outline:
    if family_of(model.config) is None:
        return Outline()
    values = model.config.to_dict()
    heads = values.get("num_attention_heads")
    return Outline(
        layers=model.config.num_hidden_layers,
        experts=next((len(getattr(module, STACKS[0])) for module in model.modules() if is_experts(module)), 0),
        shares_keys=values.get("num_key_value_heads", heads) != heads,
        is_tied=model.get_output_embeddings().weight is model.get_input_embeddings().weight,
    )
