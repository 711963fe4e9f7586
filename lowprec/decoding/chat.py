"""A conversation of several turns."""

from collections.abc import Iterator

from lowprec.data import prompt_ids
from lowprec.decoding.decoder import Decoder
from lowprec.decoding.request import check_prompt
from lowprec.notices import notice


class Chat:
    """Remembers the turns, so that the decoder computes only what each new one adds."""

    def __init__(self, decoder: Decoder, system: str | None = None, template: bool = True) -> None:
        self._decoder, self._system, self._template = decoder, system, template
        self.messages: list[dict[str, str]] = []

    def reply(self, text: str) -> Iterator[str]:
        """Stream the answer to `text`. A message too long for the context raises ConfigError and changes nothing."""
        context, messages = self._decoder.context, [*self.messages, {"role": "user", "content": text}]
        check_prompt(self._ids(messages[-1:]), context, "That message")
        if context is not None:
            room = min(self._decoder.sampling.max_new_tokens, context // 4)
            while len(messages) > 1 and len(self._ids(messages)) + room > context:
                del messages[:2]
            if len(messages) <= len(self.messages):
                notice("The conversation has outgrown the model's context, so its oldest turns are forgotten.")
        answer = ""
        for piece in self._decoder.stream(self._ids(messages)):
            answer += piece
            yield piece
        self.messages = [*messages, {"role": "assistant", "content": answer}]

    def _ids(self, messages: list[dict[str, str]]) -> list[int]:
        return prompt_ids(self._decoder.tokenizer, messages, self._system, self._template)
