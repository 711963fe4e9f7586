"""How a model is asked where the user does not say: the one rule for every recipe, the server and an exported file."""

from typing import Any

from lowprec.chat.reasoning import thinks
from lowprec.training_info.info import TrainingInfo

USUAL_NEW_TOKENS = 256
REASONING_TOKENS = 8192
CONSTRAINTS = ("choices", "json_schema")
_SPARE_TOKENS = 16
_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def room_for(longest_answer: int) -> int:
    """The tokens to allow an answer, if the longest expected one has so many."""
    return 2 * longest_answer + _SPARE_TOKENS


def _reasons_in_its_own_way(tokenizer: Any, info: TrainingInfo, template_args: dict[str, Any]) -> bool:
    """A model that was fine-tuned on answers is asked as those were scored, whether they have reasoning or not."""
    return not info.longest_answer and thinks(tokenizer, info.template_args | template_args)


def answer_defaults(
    tokenizer: Any,
    generation_config: Any,
    info: TrainingInfo,
    template_args: dict[str, Any] | None = None,
    usual_new_tokens: int = USUAL_NEW_TOKENS,
) -> dict[str, Any]:
    """The keys of an answer that the model was trained with. They always include `max_new_tokens`.

    A thinking model gets the sampling that its makers give, since greedy reasoning tends to loop.
    """
    keys: dict[str, Any] = {"max_new_tokens": max(usual_new_tokens, room_for(info.longest_answer))}
    if _reasons_in_its_own_way(tokenizer, info, template_args or {}):
        keys["max_new_tokens"] = max(REASONING_TOKENS, getattr(generation_config, "max_new_tokens", None) or 0)
        if getattr(generation_config, "do_sample", False):
            stated = {key: getattr(generation_config, key, None) for key in _SAMPLING_KEYS}
            keys |= {"temperature": 1.0} | {key: value for key, value in stated.items() if value is not None}
    return keys | {key: value for key, value in info.generation.items() if key != "n"}
