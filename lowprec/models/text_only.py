"""A causal LM around a language model that transformers has only inside a wrapper, as it has Qwen3-VL's."""

import functools
from typing import Any

from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from lowprec.kernels.layers import soft_cap


def _shaped(logits: Tensor, config: Any) -> Tensor:
    def setting(name: str, otherwise: float) -> float:
        return getattr(config, name, None) or otherwise

    scale = setting("logit_scale", 1) * setting("output_multiplier", 1) / setting("logits_scaling", 1)
    return soft_cap(logits if scale == 1 else logits * scale, setting("final_logit_softcapping", 0))


@functools.cache
def text_only_class(body_class: Any, head_has_bias: bool) -> Any:
    # The family's own base class says which attention it supports, and which modules are its layers.
    family = next(kind for kind in body_class.__mro__[1:] if issubclass(kind, PreTrainedModel))

    class TextOnly(family, GenerationMixin):  # type: ignore[misc, valid-type]
        config_class = body_class.config_class
        base_model_prefix = "model"

        def __init__(self, config: Any) -> None:
            super().__init__(config)
            self.model = body_class(config)
            embedding = self.model.get_input_embeddings()
            self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=head_has_bias)
            name = next(name for name, module in self.named_modules() if module is embedding)
            self._tied_weights_keys = {"lm_head.weight": f"{name}.weight"}
            self.post_init()

        def get_input_embeddings(self) -> nn.Module:
            return self.model.get_input_embeddings()

        def forward(
            self,
            input_ids: Tensor | None = None,
            attention_mask: Tensor | None = None,
            position_ids: Tensor | None = None,
            cache: Any = None,
            logits_to_keep: int = 0,
            **kwargs: Any,
        ) -> Any:
            inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
            output = self.model(**inputs, cache=cache, **kwargs)
            logits = self.lm_head(output.last_hidden_state[:, -logits_to_keep:])
            return CausalLMOutputWithPast(logits=_shaped(logits, self.config), cache=output.get("cache"))

    TextOnly.__name__ = TextOnly.__qualname__ = body_class.__name__.removesuffix("Model") + "ForCausalLM"
    TextOnly.__module__ = body_class.__module__  # where transformers reads which attention and experts it can set
    return TextOnly
