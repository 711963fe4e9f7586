"""A backend that wants to write one text, whatever it is asked. Pushed off that, it writes at random."""

import dataclasses
from types import SimpleNamespace

import torch

from lowprec.chat.stop_tokens import stop_tokens
from lowprec.decoding.backends.base import Backend
from lowprec.decoding.decoder import Decoder
from lowprec.decoding.generation import Generation


class Scripted(Backend):
    def __init__(self, tokenizer, prompt_length, text):
        super().__init__(None, torch.float32, None, None)
        self._script = [*tokenizer.encode(text, add_special_tokens=False), stop_tokens(tokenizer, None)[0]]
        self._size, self._start = len(tokenizer), prompt_length

    def _compute(self, work, last):
        rows = []
        for each in work:
            written = each.ids[self._start :]
            rows.append(torch.rand(self._size, generator=torch.Generator().manual_seed(len(written))))
            if written == self._script[: len(written)] and len(written) < len(self._script):
                rows[-1][self._script[len(written)]] = 50
        return torch.stack(rows)

    suits = load = _copy = _replace_weights = lambda *arguments: None


def scripted_answer(tokenizer, prompt, text, grammar=None, **keys):
    """The answer of a model that would write `text`, under those keys. Also checks what a stream of it gives."""
    source = SimpleNamespace(tokenizer=tokenizer, generation_config=None, training_info=SimpleNamespace(labels=None))
    generation = Generation(**{"max_new_tokens": 4000} | keys)
    form = generation.form(source)
    form = dataclasses.replace(form, grammar=grammar or form.grammar)
    decoder = Decoder(Scripted(tokenizer, len(prompt.ids), text), tokenizer, generation.sampling(0), form)
    [[answer]] = decoder.answers([prompt])
    thoughts = []
    assert "".join(decoder.stream(prompt, thoughts.append)) == answer.text or answer.tool_calls
    assert "".join(thoughts) == answer.reasoning
    return answer
