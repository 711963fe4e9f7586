"""Which tokens end a model's answer."""

import contextlib
import functools
from typing import Any

from lowprec.chat.templates import render_as_saved
from lowprec.chat.turns import TurnFinder


def stop_tokens(tokenizer: Any, generation_config: Any) -> list[int]:
    """The tokenizer's end token, those that end an answer or a call in its chat template, and the config's."""
    listed = getattr(generation_config, "eos_token_id", None)
    closing = _template_stops(tokenizer)
    # A GGUF has keys for the first three only.
    ids = [tokenizer.eos_token_id, *closing[:1], *(listed if isinstance(listed, list | tuple) else [listed]), *closing]
    return [token for token in dict.fromkeys(ids) if token is not None and 0 <= token < len(tokenizer)]


def _template_stops(tokenizer: Any) -> list[int]:
    """Configs often leave these out: Gemma's <end_of_turn>, Llama 3's <|eot_id|>, Phi-3's <|end|>."""
    if not tokenizer.chat_template:
        return []
    special = {token.content: index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    render = functools.partial(render_as_saved, tokenizer)
    found = []
    with contextlib.suppress(Exception):  # a template can raise anything, and chat=false must work with a broken one
        turns = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "ANSWERMARK"}]
        after = render(turns, False).partition("ANSWERMARK")[2].lstrip()
        found += [token for token in special if after.startswith(token)][:1]
        found += TurnFinder(render, special, tokenizer.eos_token).stops  # those that training ends a turn with
    return [special[token] for token in found if token in special]
