"""Models small enough for unit tests of recipes."""

import os
import string
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    BertConfig,
    BertModel,
    BertTokenizer,
    LlamaConfig,
    PreTrainedTokenizerFast,
)

from lowprec.models.quiet import quiet

__all__ = ["tiny_encoder", "tiny_model"]

_WORDS = "the and is of to in what you are it that for with this how user assistant system"
_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def tiny_model(folder: str | os.PathLike[str]) -> Path:
    """Save a random two-layer Llama and a chat tokenizer in `folder`. Works offline, and always gives the same."""
    vocab, merges = _vocabulary(["<|endoftext|>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE(vocab, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(list(vocab)[:3])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=_TEMPLATE
    )
    config = LlamaConfig(
        vocab_size=len(vocab),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=2048,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return _save(AutoModelForCausalLM.from_config(config), tokenizer, folder)


def tiny_encoder(folder: str | os.PathLike[str]) -> Path:
    """Save a random two-layer BERT and its tokenizer in `folder`. Works offline, and always gives the same."""
    letters = string.ascii_lowercase + string.digits
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *string.punctuation, *_WORDS.split()]
    tokens += [f"##{letter}" for letter in letters]
    tokenizer = BertTokenizer(vocab={token: index for index, token in enumerate(tokens)})
    sizes: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = BertConfig(vocab_size=len(tokens), num_hidden_layers=2, max_position_embeddings=128, **sizes)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return _save(BertModel(config), tokenizer, folder)


def _vocabulary(
    first: list[str], alphabet: list[str], space: str = "Ġ", words: str = _WORDS
) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """BPE tokens for every prefix of `words`, with and without a leading space, and the merges that form them."""
    prefixes = [word[:end] for w in words.split() for word in (space + w, w) for end in range(2, len(word) + 1)]
    vocab = {token: index for index, token in enumerate(dict.fromkeys([*first, *sorted(alphabet), *prefixes]))}
    splits = [(token[:cut], token[cut:]) for token in dict.fromkeys(prefixes) for cut in range(1, len(token))]
    return vocab, [(left, right) for left, right in splits if left in vocab and right in vocab]


def _save(model: Any, tokenizer: Any, folder: str | os.PathLike[str]) -> Path:
    quiet()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)
