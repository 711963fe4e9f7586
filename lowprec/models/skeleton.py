"""A model's modules without its weights."""

import copy
import functools
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM

from lowprec.formats.plan import Quantizable, plan_formats
from lowprec.patching.kinds import embedding_scale, is_linear, is_transposed, matrix_of


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    # One that is there already is being tied, and must keep its identity.
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def build_skeleton(config: Any, dtype: torch.dtype, trust_remote_code: bool = False, kind: Any = None) -> Any:
    """The model with its parameters on the meta device and its buffers real, so rotary frequencies stay fp32.

    `kind` is its class, where `AutoModelForCausalLM` is not to choose.
    """
    automatic = functools.partial(AutoModelForCausalLM.from_config, trust_remote_code=trust_remote_code)
    build = kind._from_config if kind else automatic
    # Naming the attention keeps a config.json from choosing a kernel to download; SDPA would drop a soft cap.
    attention = "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None
    with register_module_parameter_registration_hook(_to_meta), torch.random.fork_rng(devices=[]):
        model = build(copy.deepcopy(config), dtype=dtype, attn_implementation=attention, experts_implementation=None)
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
        self._quantizable = _quantizable(model, self.aliases)
        embedding = model.get_input_embeddings()
        self.embedding = next((f"{name}.weight" for name, module in model.named_modules() if module is embedding), "")
        self.parameter_count = sum(parameter.numel() for parameter in model.parameters())

    def by_output(self, name: str, tensor: Tensor) -> Tensor:
        """A view of the model's tensor with a row for each output, as blocks and GGUF files have it; and back."""
        return tensor.T if name in self.transposed else tensor

    def shape_by_output(self, name: str) -> tuple[int, ...]:
        return tuple(self.by_output(name, torch.empty(self.shapes[name], device="meta")).shape)

    def plan(self, format: str) -> dict[str, str]:
        """The format that each tensor takes in a model of `format`."""
        return plan_formats(self.shapes, self._quantizable, format)


def _quantizable(model: Any, aliases: dict[str, list[str]]) -> dict[str, Quantizable]:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    readers = {
        f"{name}.weight": module
        for name, module in model.named_modules()
        if is_linear(module) or (module is embedding and embedding_scale(module) is not None)
    }
    found = {}
    for name, users in aliases.items():
        if all(user in readers for user in users):  # every layer that shares a tied weight must read blocks
            layer = readers[name]
            found[name] = Quantizable(matrix_of(layer).data.shape[1], layer is embedding or layer is head)
    return found
