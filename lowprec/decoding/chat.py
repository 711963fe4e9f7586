"""A conversation of several turns."""

from collections.abc import Callable, Iterator
from os.path import commonprefix

from lowprec.decoding.decoder import Decoder
from lowprec.decoding.request import check_prompt
from lowprec.decoding.text import whole_characters
from lowprec.notices import notice
from lowprec.training_info.prompter import Prompter


class Chat:
    """Remembers the turns, so that the decoder computes only what each new one adds."""

    def __init__(self, decoder: Decoder, prompter: Prompter | None = None) -> None:
        self._decoder, self._prompter = decoder, prompter or Prompter(decoder.tokenizer)
        self.messages: list[dict[str, str]] = []

    def reply(self, text: str, on_reasoning: Callable[[str], object] | None = None) -> Iterator[str]:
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
        for piece in self._decoder.stream(self._prompter.of(messages), on_reasoning):
            answer += piece
            yield piece
        if answer.startswith(" ") and self._adds_space():
            answer = answer[1:]
        self.messages = [*messages, {"role": "assistant", "content": answer}]

    def _adds_space(self) -> bool:
        """Whether the template or the tokenizer puts a space before an earlier answer, as SentencePiece models do."""
        question = {"role": "user", "content": "Question"}
        later = self._ids([question, {"role": "assistant", "content": "Answer"}, question])
        asked = len(commonprefix([self._ids([question]), later]))
        return " Answer" in "".join(whole_characters(self._decoder.tokenizer, later[asked:]))

    def _ids(self, messages: list[dict[str, str]]) -> list[int]:
        return self._prompter.of(messages).ids
