"""Which tokens end a model's answer."""

from typing import Any


def stop_tokens(tokenizer: Any, generation_config: Any) -> list[int]:
    """The tokenizer's end token, the one that closes a turn in its chat template, and the generation config's."""
    listed = getattr(generation_config, "eos_token_id", None)
    ids = [tokenizer.eos_token_id, _end_of_turn(tokenizer), *(listed if isinstance(listed, list | tuple) else [listed])]
    return [token for token in dict.fromkeys(ids) if token is not None and 0 <= token < len(tokenizer)]


def _end_of_turn(tokenizer: Any) -> int | None:
    # Configs often leave it out: Gemma's <end_of_turn>, Llama 3's <|eot_id|>, Phi-3's <|end|>.
    if not tokenizer.chat_template:
        return None
    messages = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "ANSWERMARK"}]
    try:
        rendered = tokenizer.apply_chat_template(messages, tokenize=False)
    except Exception:  # a template can raise anything, and chat=false must still work with a broken one
        return None
    after = rendered.partition("ANSWERMARK")[2].lstrip()
    added = tokenizer.added_tokens_decoder.items()
    return next((index for index, token in added if token.special and after.startswith(token.content)), None)
