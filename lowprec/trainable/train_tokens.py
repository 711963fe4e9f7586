"""`lora.train_tokens`: which tokens' rows in the embedding and the head are trained beside an adapter.

A base model's chat tokens often share one untrained row with many reserved tokens. No change to the layers in between
can make the head prefer one of those to the others, so LoRA alone never learns to end its turn.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lowprec.errors import ConfigError
from lowprec.models.source import ModelSource
from lowprec.models.weights import dense, weight_reader
from lowprec.nn.quantized import QuantizedEmbedding
from lowprec.nn.token_rows import EmbeddingRows, HeadRows
from lowprec.patching.kinds import embedding_scale, is_linear
from lowprec.quant.blocks import row_chunks
from lowprec.shell import quoted

# Of the rows' usual distance from their mean. In SmolLM2-135M, the chat tokens lie 0.03 from another token's row in
# the base model and 0.17 in the Instruct one, and ordinary tokens 0.6 or more.
_TOO_CLOSE = 0.1
_SAMPLED_ROWS = 4096  # from which that usual distance is taken


def token_layers(model: Any) -> list[str]:
    """The names of a stock model's embedding and head; none unless they are a plain lookup and a plain product."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is None or embedding_scale(embedding) is None or not is_linear(head):
        return []
    names = {module: name for name, module in model.named_modules()}
    return [names[embedding], names[head]]


def named_tokens(source: ModelSource, names: list[str]) -> list[int]:
    """Each name is a token as the vocabulary spells it, or a token's number."""
    vocabulary = source.tokenizer.get_vocab()
    ids = []
    for name in names:
        token = vocabulary.get(name, int(name) if name.isdecimal() else None)
        if token is None or token >= source.embedding_rows:
            raise ConfigError(
                f"lora.train_tokens: this model has no token {name!r}. Use auto, none, or a list such as "
                + quoted(f'lora.train_tokens=["{source.tokenizer.eos_token}"]')
                + "."
            )
        ids.append(token)
    return ids


def never_learned(source: ModelSource, tables: list[str], used: Iterable[int]) -> list[int]:
    """Those of the `used` added tokens whose row in one of `tables` is next to zero, or to another token's."""
    candidates = torch.tensor(sorted(source.tokenizer.added_tokens_decoder.keys() & set(used)), dtype=torch.int64)
    if not len(candidates):
        return []
    read, found = weight_reader(source), torch.zeros(len(candidates), dtype=torch.bool)
    for name in tables:
        found |= _indistinct(dense(source, name, read(name)), candidates)
    return candidates[found].tolist()


def _indistinct(table: Tensor, ids: Tensor) -> Tensor:
    sample, rows = table[:: max(1, len(table) // _SAMPLED_ROWS)].float(), table[ids].float()
    reach = _TOO_CLOSE * (sample - sample.mean(0)).norm(dim=1).median()
    parts = (table[part].float() for part in row_chunks(table.shape, table.device))
    nearby = sum((torch.cdist(rows, part) < reach).sum(1) for part in parts)  # each row counts itself
    return (nearby > 1) | (rows.norm(dim=1) < reach)


def add_token_rows(model: Any, widths: dict[str, int], ids: list[int], dtype: torch.dtype) -> None:
    """`widths` has those of the embedding and of the head, by their names."""
    embedding_name, head_name = widths
    embedding, head = model.get_submodule(embedding_name), model.get_submodule(head_name)
    rows, head_rows = (nn.Parameter(torch.empty(len(ids), w, dtype=dtype, device="meta")) for w in widths.values())
    scale = embedding.scale if isinstance(embedding, QuantizedEmbedding) else embedding_scale(embedding)
    assert scale is not None
    model.set_submodule(embedding_name, EmbeddingRows(embedding, ids, rows, scale))
    model.set_submodule(head_name, HeadRows(head, ids, rows if head.weight is embedding.weight else head_rows))
