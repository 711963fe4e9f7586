"""A GGUF file's tokenizer, with as much of a transformers tokenizer's interface as generating needs."""

from collections.abc import Sequence
from typing import Any

from tokenizers import AddedToken, Tokenizer

from lowprec.chat.jinja import render


class GgufTokenizer:
    is_fast = True

    def __init__(self, backend: Tokenizer, chat_template: str | dict[str, str] | None, roles: dict[str, str]) -> None:
        """`roles` has tokens by names such as `eos_token`."""
        self.backend_tokenizer, self.chat_template, self._roles = backend, chat_template, roles
        self.bos_token, self.eos_token = roles.get("bos_token"), roles.get("eos_token")
        self.bos_token_id, self.eos_token_id, self.pad_token_id = (
            backend.token_to_id(roles[role]) if role in roles else None
            for role in ("bos_token", "eos_token", "pad_token")
        )
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        backend.add_special_tokens(
            [AddedToken(token, normalized=False) for token in roles.values() if token not in added]
        )
        self.added_tokens_decoder: dict[int, AddedToken] = backend.get_added_tokens_decoder()
        self._length: int = backend.get_vocab_size()

    def __len__(self) -> int:
        return self._length

    def __call__(self, text: str, add_special_tokens: bool = True, verbose: bool = False) -> dict[str, list[int]]:
        return {"input_ids": self.encode(text, add_special_tokens)}

    def encode(self, text: str, add_special_tokens: bool = True, verbose: bool = False) -> list[int]:
        return self.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(
        self, ids: Sequence[int], skip_special_tokens: bool = False, clean_up_tokenization_spaces: bool = False
    ) -> str:
        if clean_up_tokenization_spaces:
            raise ValueError("A GGUF file's tokenizer does not clean up spaces")
        return self.backend_tokenizer.decode(ids, skip_special_tokens=skip_special_tokens)

    def get_vocab(self) -> dict[str, int]:
        return self.backend_tokenizer.get_vocab()

    def convert_ids_to_tokens(self, ids: int | Sequence[int]) -> Any:
        token_of = self.backend_tokenizer.id_to_token
        return token_of(ids) if isinstance(ids, int) else [token_of(each) for each in ids]

    def apply_chat_template(
        self,
        messages: list[dict[str, Any]],
        *,
        tokenize: bool,
        tools: list[dict] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
    ) -> Any:
        template = chat_template or self.chat_template
        if isinstance(template, dict):
            template = template.get("tool_use" if tools is not None and "tool_use" in template else "default")
        if template is None:
            raise ValueError("it has no default chat template")
        text = render(template, messages, tools=tools, add_generation_prompt=add_generation_prompt, **self._roles)
        return self.encode(text, add_special_tokens=False) if tokenize else text
