"""An encoder's tokenizer as GGUF metadata, and back: WordPiece, Unigram or BPE.

llama.cpp's keys hold the vocabulary. Our own key holds the rest of tokenizer.json, so that it reads back exactly.
"""

import base64
import json
from typing import Any

import numpy as np
from gguf import TokenType
from tokenizers import Tokenizer

from lowprec.architectures.base import Values
from lowprec.errors import ConfigError
from lowprec.gguf.pretokenizers import identify, steps

_PREFIX = "tokenizer.ggml."
_OWN_KEY, _VERSION = "lowprec.encoder_tokenizer", 1
_UNKNOWN_TO_LLAMA_CPP = "lowprec"  # which it refuses, where any of its own names would split text differently
_SPACE, _CONTINUED = "▁", "##"


def describe_tokenizer(tokenizer: Tokenizer, rows: int) -> Values:
    """The metadata for `tokenizer`, padded to the embedding's `rows`."""
    definition = json.loads(tokenizer.to_str()) | {"padding": None, "truncation": None}
    if max(tokenizer.get_vocab().values()) >= rows:
        raise ConfigError(f"The tokenizer has more tokens than the encoder's {rows}. Use the model's own.")
    model, keys = definition["model"], _describe_splitting(tokenizer, definition)
    stored: Values = {"version": _VERSION, "definition": definition}
    vocabulary = model.pop("vocab")
    if model["type"] == "Unigram":
        own = {index: token for index, (token, _) in enumerate(vocabulary)}
        scores = [float(score) for _, score in vocabulary]
        keys["scores"] = scores + [0.0] * (rows - len(scores))
        if not np.allclose(np.array(scores, np.float32), scores, rtol=1e-14, atol=0):  # SentencePiece's are fp32
            stored["scores"] = scores
    else:
        own = {index: token for token, index in vocabulary.items()}
    if keys["model"] == "gpt2":  # no byte-level token holds a space
        keys["merges"] = [" ".join(pair) for pair in model.pop("merges")]
    keys["tokens"], keys["token_type"] = _listed(own, definition["added_tokens"], keys, rows)
    stored["exceptions"] = {i: own.get(i) for i, token in enumerate(_restored(keys)) if token != own.get(i)}
    return {_PREFIX + key: value for key, value in keys.items() if value not in (None, [])} | {
        _OWN_KEY: json.dumps(stored)
    }


def llama_cpp_splits(metadata: Values) -> bool:
    return metadata[_PREFIX + "model"] != _UNKNOWN_TO_LLAMA_CPP


def _describe_splitting(tokenizer: Tokenizer, definition: Values) -> Values:
    model, normalizers = definition["model"], {step["type"]: step for step in steps(definition["normalizer"])}
    splitters = {step["type"]: step for step in steps(definition["pre_tokenizer"])}
    encoding = tokenizer.encode("a")
    if encoding.special_tokens_mask != [1, *[0] * (len(encoding) - 2), 1]:  # llama.cpp adds one token at each end
        return {"model": _UNKNOWN_TO_LLAMA_CPP}
    first, *_, last = encoding.ids
    ends = {"bos_token_id": first, "eos_token_id": last, "seperator_token_id": last}  # llama.cpp's spelling
    ends |= {"add_bos_token": True, "add_eos_token": True}
    is_bert = normalizers.keys() == {"BertNormalizer"} and splitters.keys() == {"BertPreTokenizer"}
    if model["type"] == "WordPiece" and is_bert and model["continuing_subword_prefix"] == _CONTINUED:
        lowercase, strip_accents = (normalizers["BertNormalizer"][key] for key in ("lowercase", "strip_accents"))
        return ends | {
            "model": "bert",
            "unknown_token_id": model["vocab"][model["unk_token"]],
            "normalizer.lowercase": lowercase,
            "normalizer.strip_accents": lowercase if strip_accents is None else strip_accents,
        }
    is_sentencepiece = "Metaspace" in splitters and normalizers.keys() <= {"Precompiled", "Replace", "Strip"}
    if model["type"] == "Unigram" and is_sentencepiece:
        table = normalizers.get("Precompiled", {}).get("precompiled_charsmap")
        return ends | {
            "model": "t5",
            "unknown_token_id": model["unk_id"],
            "add_space_prefix": splitters["Metaspace"]["prepend_scheme"] != "never",
            "remove_extra_whitespaces": "WhitespaceSplit" in splitters or "Replace" in normalizers,
            "precompiled_charsmap": base64.b64decode(table) if table else None,
        }
    if model["type"] == "BPE" and (entry := identify(definition)):
        return ends | {"model": "gpt2", "pre": entry.names[0], "normalizer.nfc": "NFC" in normalizers}
    return {"model": _UNKNOWN_TO_LLAMA_CPP}


def _listed(own: dict[int, str], added: list[Values], keys: Values, rows: int) -> tuple[list[str], list[int]]:
    """Each row's token as llama.cpp spells it, and its type."""
    found = {index: (_spelled(token, keys), TokenType.NORMAL) for index, token in own.items()}
    for token in added:
        found[token["id"]] = token["content"], TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    if (unknown := keys.get("unknown_token_id")) is not None:
        found[unknown] = own[unknown], TokenType.UNKNOWN
    types: dict[str, int] = {}
    for index in range(rows):
        text, kind = found.get(index, ("", TokenType.UNUSED))
        if not text or text in types:  # llama.cpp needs them to be distinct
            text, kind = f"[PAD{index}]", TokenType.UNUSED
        types[text] = int(kind)
    return list(types), list(types.values())


def _spelled(token: str, keys: Values) -> str:
    """WordPiece marks the pieces that continue a word, and llama.cpp those that start one."""
    if keys["model"] != "bert":
        return token
    return token.removeprefix(_CONTINUED) if token.startswith(_CONTINUED) else _SPACE + token


def _restored(keys: Values) -> list[str | None]:
    """The inverse of `_listed`, for all but a few tokens."""

    def restore(text: str, kind: int) -> str | None:
        if kind == TokenType.UNUSED:
            return None
        if keys["model"] != "bert" or kind != TokenType.NORMAL:
            return text
        return text.removeprefix(_SPACE) if text.startswith(_SPACE) else _CONTINUED + text

    return [restore(text, kind) for text, kind in zip(keys["tokens"], keys["token_type"], strict=True)]


def read_tokenizer(name: str, metadata: Values) -> Tokenizer:
    stored = json.loads(metadata[_OWN_KEY])
    if stored["version"] != _VERSION:
        raise ConfigError(f"{name} was written by a newer lowprec. Upgrade it.")
    keys = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    tokens = _restored(keys)
    for index, token in stored["exceptions"].items():
        tokens[int(index)] = token
    model: dict[str, Any] = stored["definition"]["model"]
    if model["type"] == "Unigram":
        pairs = zip(tokens, stored.get("scores", keys["scores"]), strict=False)
        model["vocab"] = [(token, score) for token, score in pairs if token is not None]
    else:
        model["vocab"] = {token: index for index, token in enumerate(tokens) if token is not None}
    if keys["model"] == "gpt2":
        model["merges"] = [merge.split(" ") for merge in keys.get("merges", ())]
    try:
        return Tokenizer.from_str(json.dumps(stored["definition"]))
    except Exception as error:  # the library raises no narrower kind
        raise ValueError(f"its tokenizer does not load: {error}") from None


def is_tokenizer_key(key: str) -> bool:
    return key.startswith(_PREFIX) or key == _OWN_KEY
