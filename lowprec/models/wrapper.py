"""Models that wrap a language model in vision or audio.

Everything else in lowprec sees only the language model, as a text-only causal LM with that model's tensor names. A
`Wrapper` translates the names where a checkpoint or an adapter is read or written.
"""

import copy
import importlib
import inspect
from typing import Any

import torch
import transformers
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, apply_renamings

from lowprec.errors import ConfigError
from lowprec.models.quirks import NEVER_TEXT_ALONE
from lowprec.models.skeleton import BUILDING
from lowprec.models.text_only import text_only_class

_AUTO_MAPPINGS = ("IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ")
# What a language model may do to its logits, each with the value that does nothing. A wrapper has its own code for
# that step, and follows only the settings that this code names: Gemma 3's has no cap, and Command A Vision's no scale.
_LOGIT_SETTINGS = {"logit_scale": 1.0, "logits_scaling": 1.0, "output_multiplier": 1.0, "final_logit_softcapping": None}


def wrapper_class(config: Any) -> Any:
    """The class of the whole model, if `config` is that of a decoder inside something larger; else None."""
    if config.is_encoder_decoder or config.get_text_config() is config:
        return None
    mappings = (getattr(transformers, f"MODEL_FOR_{name}_MAPPING") for name in _AUTO_MAPPINGS)
    return next((mapping[type(config)] for mapping in mappings if type(config) in mapping), None)


class Wrapper:
    """`model` is the whole, on the meta device. `text_class` builds the language model alone from `text_config`."""

    def __init__(self, config: Any) -> None:
        if "Diffusion" in wrapper_class(config).__name__:
            raise _refusal(config, "it writes by diffusion, and not token by token")
        self.config, self.model = config, _on_meta(wrapper_class(config), config)
        pixels = inspect.signature(self.model.forward).parameters.get("pixel_values")
        if (pixels and pixels.default is pixels.empty) or config.model_type in NEVER_TEXT_ALONE:
            raise _refusal(config, "it needs an image or sound with every text")
        self.text_config = copy.deepcopy(config.get_text_config())
        self.text_config.name_or_path = config.name_or_path
        body_name, head_name = _body_and_head(self.model, config)
        body, head = self.model.get_submodule(body_name), self.model.get_submodule(head_name)
        self.text_config.tie_word_embeddings = head.weight is body.get_input_embeddings().weight
        followed = _names_in(type(self.model.get_submodule(head_name.rpartition(".")[0])))
        for setting, neutral in _LOGIT_SETTINGS.items():
            if setting not in followed and getattr(self.text_config, setting, None) is not None:
                setattr(self.text_config, setting, neutral)
        self.text_class = _causal_class(self.text_config, body, head)

        text = _on_meta(self.text_class, self.text_config)
        self._prefixes = dict(zip(_body_and_head(text, config), (body_name, head_name), strict=True))
        whole, own = self.model.state_dict(), text.state_dict()
        self.text_names = {self.whole_name(name): name for name in own}
        if any(name not in whole or whole[name].shape != own[text].shape for name, text in self.text_names.items()):
            raise _refusal(config, "its language model has other weights than the same model alone")
        self._whole_names = set(whole)
        self._renamings = [r for r in get_model_conversion_mapping(self.model) if isinstance(r, WeightRenaming)]
        self.other_parameters: int = self.model.num_parameters() - text.num_parameters()

    def whole_name(self, name: str) -> str:
        """What the whole model calls one of the language model's tensors or modules."""
        return _with_prefix(name, self._prefixes)

    def inner_name(self, name: str) -> str:
        """The reverse of `whole_name`, also for a tensor that the model does not have."""
        return _with_prefix(name, {whole: own for own, whole in self._prefixes.items()})

    def text_name(self, name: str) -> str | None:
        """The language model's name for a tensor that goes by any of its names; None for one of another part."""
        if name in self.text_names.values():
            return name
        if name not in self._whole_names:  # as older versions of transformers had it
            name = apply_renamings(name, self._renamings)
        return self.text_names.get(name, None if name in self._whole_names else name)

    @property
    def also_loads_as_text(self) -> bool:
        """Whether `AutoModelForCausalLM` gives the language model alone, as it does for Qwen3.5."""
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(self.config), None) is self.text_class

    def config_around(self, text_config: Any, dtype: torch.dtype) -> Any:
        """The whole model's config, with what an adapter or a fine-tune can change in the language model's."""
        config = copy.deepcopy(self.config)
        inner = config.get_text_config()
        config.dtype = inner.dtype = dtype
        config.architectures = [type(self.model).__name__]
        inner.vocab_size = text_config.vocab_size
        if text_config.tie_word_embeddings != self.text_config.tie_word_embeddings:
            config.tie_word_embeddings = inner.tie_word_embeddings = text_config.tie_word_embeddings
        return config


def _refusal(config: Any, reason: str) -> ConfigError:
    return ConfigError(
        f"{config.name_or_path} ({config.model_type}) cannot be used as a causal language model: {reason}. "
        "Use another, such as Qwen3.5 or Gemma 4."
    )


def _on_meta(kind: Any, config: Any) -> Any:
    with BUILDING, torch.device("meta"):
        return kind._from_config(copy.deepcopy(config), attn_implementation="eager", experts_implementation=None)


def _names_in(kind: type) -> set[Any]:
    """The attributes and texts that a class's methods name."""
    methods = [each for base in kind.__mro__ for each in vars(base).values() if inspect.isfunction(each)]
    codes = [method.__code__ for method in map(inspect.unwrap, methods) if inspect.isfunction(method)]
    return {name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}


def _with_prefix(name: str, prefixes: dict[str, str]) -> str:
    old = next((prefix for prefix in prefixes if f"{name}.".startswith(f"{prefix}.")), None)
    return name if old is None else prefixes[old] + name.removeprefix(old)


def _body_and_head(model: Any, config: Any) -> tuple[str, str]:
    """The names of the module that turns tokens into states, and of the layer that turns those into logits."""
    names = {module: name for name, module in model.named_modules()}
    models = [module for module in names if isinstance(module, transformers.PreTrainedModel)]
    text_kind = type(config.get_text_config())
    bodies = [each for each in models[1:] if type(each.config) is text_kind and each.get_output_embeddings() is None]
    heads = [head for each in models if isinstance(head := each.get_output_embeddings(), nn.Linear)]
    if not bodies or not heads:
        raise _refusal(config, "it has no separate language model with an output layer")
    return names[bodies[0]], names[heads[0]]


def _causal_class(text_config: Any, body: Any, head: nn.Linear) -> Any:
    """transformers' own causal LM around `body`, or else one of ours."""
    for name, kind in vars(importlib.import_module(type(body).__module__)).items():
        if name.endswith("ForCausalLM") and getattr(kind, "config_class", None) is type(text_config):
            return kind
    body_class: Any = type(body)
    return text_only_class(body_class, head.bias is not None)
