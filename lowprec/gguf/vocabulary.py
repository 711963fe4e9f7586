"""A tokenizer, its chat template and its stop tokens as GGUF metadata, and back."""

import json
import re
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from lowprec.architectures.base import Values
from lowprec.errors import ConfigError
from lowprec.gguf.presets import without_presets
from lowprec.gguf.pretokenizers import PRE_TOKENIZERS, identify, steps
from lowprec.gguf.token_names import VISIBLE_MARKS, end_tokens

_PREFIX = "tokenizer.ggml."
SUPPRESSED_KEY = f"{_PREFIX}suppress_tokens"
_ROLES = {"bos": "bos_token_id", "eos": "eos_token_id", "unk": "unknown_token_id", "pad": "padding_token_id"}
_STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
# Our own key: tokenizer.json without its vocabulary. GGUF's keys cannot hold all of it, such as which added tokens
# swallow white space.
_PIPELINE, _PIPELINE_VERSION = "lowprec.tokenizer", 1
_TEMPLATE = "tokenizer.chat_template"
_SPACE = "▁"
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}


def describe_tokenizer(name: str, tokenizer: Any, rows: int, stops: list[int], presets: str = "") -> Values:
    """The metadata for `tokenizer`, padded to the embedding's `rows`. Refuses one that llama.cpp has no name for."""
    definition = json.loads(tokenizer.backend_tokenizer.to_str()) if hasattr(tokenizer, "backend_tokenizer") else {}
    keys = _describe_splitting(definition)
    if keys is None:
        known = ", ".join(entry.names[0] for entry in PRE_TOKENIZERS)
        raise ConfigError(
            f"llama.cpp has no name for the pre-tokenizer of {name}, and would split text differently. Supported: "
            f"SentencePiece-style BPE, and byte-level BPE as in {known}."
        )
    vocab, merges = definition["model"].pop("vocab"), definition["model"].pop("merges")
    if max(vocab.values()) >= rows:
        raise ConfigError(f"The tokenizer of {name} has more tokens than the model's {rows}. Use the model's own.")
    # Gemma 3's tokenizer has an image token for which its text models have no row.
    definition["added_tokens"] = [token for token in definition["added_tokens"] if token["id"] < rows]
    pieces = keys["model"] == "llama"
    tokens, types = [f"[PAD{index}]" for index in range(rows)], [TokenType.UNUSED] * rows
    for token, index in vocab.items():
        is_byte = pieces and re.fullmatch(r"<0x[0-9A-F]{2}>", token)
        tokens[index], types[index] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in definition["added_tokens"]:
        index, token = added["id"], added["content"]
        tokens[index] = token
        if added["special"] and token not in VISIBLE_MARKS:
            types[index] = TokenType.UNKNOWN if pieces and index == tokenizer.unk_token_id else TokenType.CONTROL
        elif not (pieces and _SPACE in token and token in vocab):  # Gemma's runs of spaces must decode as spaces
            types[index] = TokenType.USER_DEFINED
    keys |= {"tokens": tokens, "token_type": [int(kind) for kind in types], "merges": [" ".join(m) for m in merges]}
    if pieces:
        # llama.cpp joins first the pair whose result scores highest; transformers the pair that is listed first.
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        keys["scores"] = [-float(ranks.get(token, len(merges))) for token in tokens]
    keys |= {key: getattr(tokenizer, f"{role}_token_id") for role, key in _ROLES.items()}
    keys |= dict(zip(_STOP_KEYS, stops, strict=False)) | {"eos_token_ids": stops}
    bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    keys |= {"add_bos_token": whole[0] != bare[0], "add_eos_token": whole[-1] != bare[-1]}
    metadata = {_PREFIX + key: value for key, value in keys.items() if value not in (None, [])}
    metadata |= _describe_templates(tokenizer.chat_template, presets)
    definition |= {"padding": None, "truncation": None}
    metadata[_PIPELINE] = json.dumps({"version": _PIPELINE_VERSION, "definition": definition})
    return metadata


def _describe_templates(templates: str | dict[str, str] | None, presets: str) -> Values:
    """The default template under the plain key, and each other under its name, where llama.cpp finds `tool_use`."""
    if not isinstance(templates, dict):
        return {_TEMPLATE: presets + templates} if templates else {}
    keys: Values = {
        _TEMPLATE if name == "default" else f"{_TEMPLATE}.{name}": presets + text for name, text in templates.items()
    }
    others = [name for name in templates if name != "default"]
    return keys | ({f"{_TEMPLATE}s": others} if others else {})


def _read_templates(metadata: Values) -> str | dict[str, str] | None:
    prefix = f"{_TEMPLATE}."
    metadata = {
        key: without_presets(text) for key, text in metadata.items() if key == _TEMPLATE or key.startswith(prefix)
    }
    named = {key.removeprefix(prefix): text for key, text in metadata.items() if key.startswith(prefix)}
    if not named:
        return metadata.get(_TEMPLATE)
    return ({"default": metadata[_TEMPLATE]} if _TEMPLATE in metadata else {}) | named


def _describe_splitting(definition: Values) -> Values | None:
    model = definition.get("model", {})
    if model.get("type") != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        return None
    if entry := identify(definition):
        return {"model": "gpt2", "pre": entry.names[0]}
    if not model["byte_fallback"] or any(
        f"<0x{byte:02X}>" not in model["vocab"] and chr(byte) not in model["vocab"] for byte in range(256)
    ):
        return None
    prefix = replaced = False
    for step in steps(definition["normalizer"]) + steps(definition["pre_tokenizer"]):
        if step == {"type": "Prepend", "prepend": _SPACE}:
            prefix = True
        elif step == _REPLACE_SPACES:
            replaced = True
        elif step["type"] == "Metaspace" and step["replacement"] == _SPACE and not step["split"]:
            prefix, replaced = prefix or step["prepend_scheme"] != "never", True
        elif not (replaced and step["type"] == "Split" and step["pattern"] == {"String": " "}):  # Gemma's: none is left
            return None
    return {"model": "llama", "pre": "default", "add_space_prefix": prefix} if replaced else None


def spaces_differ(tokenizer: Any) -> bool:
    """Whether transformers puts a space before the first piece of text only, and llama.cpp after special tokens too."""
    return getattr(tokenizer.backend_tokenizer.pre_tokenizer, "prepend_scheme", None) == "first"


def model_name(name: str, tokenizer: Any) -> str:
    """`general.name`. llama.cpp drops white space after added tokens exactly when it holds "phi3" or "phi-3"."""
    name = re.sub(r"(?i)(phi)-?3", r"\1 3", name)
    strips = any(token.rstrip for token in tokenizer.added_tokens_decoder.values())
    needed = {"<unk>", "<s>", "</s>", "<|endoftext|>"}  # it then looks these up, and fails without them
    return f"{name} (phi3)" if strips and needed <= tokenizer.get_vocab().keys() else name


def read_stop_tokens(metadata: Values) -> list[int]:
    """Those that the file lists, and those at which llama.cpp stops unasked."""
    ids = [*(metadata.get(_PREFIX + key) for key in _STOP_KEYS), *metadata.get(_PREFIX + "eos_token_ids", ())]
    tokens = metadata[_PREFIX + "tokens"]
    ids += end_tokens(tokens, metadata.get(_PREFIX + "token_type", [TokenType.NORMAL] * len(tokens)))
    if not all(isinstance(index, int | None) for index in ids):
        raise ValueError("a stop token's id is not a number")
    return [index for index in dict.fromkeys(ids) if index is not None]


def read_tokenizer(name: str, metadata: Values) -> Any:
    """As a transformers tokenizer."""
    from transformers import PreTrainedTokenizerFast

    backend, templates, roles = tokenizer_parts(name, metadata)
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=templates, **roles)


def tokenizer_parts(name: str, metadata: Values) -> tuple[Tokenizer, str | dict[str, str] | None, dict[str, str]]:
    """What splits text, the chat templates, and the tokens by names such as `eos_token`."""
    keys = {key.removeprefix(_PREFIX): value for key, value in metadata.items() if key.startswith(_PREFIX)}
    tokens = keys["tokens"]
    types = keys.get("token_type", [TokenType.NORMAL] * len(tokens))
    count = 1 + max(index for index, kind in enumerate(types) if kind != TokenType.UNUSED)
    vocab = {token: index for index, token in enumerate(tokens[:count])}
    roles = {f"{role}_token": tokens[keys[key]] for role, key in _ROLES.items() if 0 <= keys.get(key, -1) < count}
    merges = [tuple(merge.split(" ")) for merge in keys.get("merges", ())]
    needs_merges = keys["model"] in ("gpt2", "gemma4") or _PIPELINE in metadata  # else the scores give them
    if needs_merges and not merges and _is_mostly_words(tokens, types):
        raise ValueError("its tokenizer has no merges")  # every word would be split into letters
    if _PIPELINE in metadata:
        stored = json.loads(metadata[_PIPELINE])
        if stored["version"] != _PIPELINE_VERSION:
            raise ConfigError(f"{name} was written by a newer lowprec. Upgrade it.")
        stored["definition"]["model"] |= {"vocab": vocab, "merges": merges}
        backend = Tokenizer.from_str(json.dumps(stored["definition"]))
    else:
        backend = _foreign_backend(name, keys, vocab, merges, roles)
        control = (TokenType.CONTROL, TokenType.UNKNOWN)
        kinds = {t: kind for t, kind in zip(tokens, types, strict=True) if kind in (*control, TokenType.USER_DEFINED)}
        special = {token for token, kind in kinds.items() if kind in control or token in VISIBLE_MARKS}
        strips = bool(re.search(r"(?i)phi-?3", metadata.get("general.name", "")))
        keep = ("<unk>", "<s>", "<|endoftext|>")
        backend.add_tokens(
            [AddedToken(t, special=t in special, normalized=False, rstrip=strips and t not in keep) for t in kinds]
        )
    return backend, _read_templates(metadata), roles


def _is_mostly_words(tokens: list[str], types: list[int]) -> bool:
    """As against single letters, which need no merges."""
    lengths = [len(token) for token, kind in zip(tokens, types, strict=True) if kind == TokenType.NORMAL]
    return lengths.count(1) < len(lengths) / 2


def _foreign_backend(name: str, keys: Values, vocab: dict[str, int], merges: list[Any], roles: Values) -> Tokenizer:
    """The tokenizer that llama.cpp would make of a file from another writer."""
    entry = next((entry for entry in PRE_TOKENIZERS if keys.get("pre") in entry.names), None)
    if keys["model"] == "llama":
        merges = _merges_by_score(vocab, keys["scores"])
        backend = _sentencepiece(vocab, merges, roles.get("unk_token"), keys.get("add_space_prefix", True))
    elif keys["model"] == "gemma4":  # the same, with its merges listed
        backend = _sentencepiece(vocab, merges, roles.get("unk_token"), prefix=False)
    elif keys["model"] == "gpt2" and entry:
        backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=entry.ignore_merges))
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in entry.patterns]
        backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
        backend.normalizer = normalizers.NFC() if entry.nfc else None
        backend.decoder = decoders.ByteLevel()
    else:
        raise ConfigError(
            f"{name} has a tokenizer that cannot be rebuilt ({keys['model']}, pre-tokenizer {keys.get('pre')}). "
            "Use the model's Hugging Face folder instead."
        )
    adds_bos = keys.get("add_bos_token", keys["model"] != "gpt2" or bool(entry and entry.ignore_merges))
    first = [roles["bos_token"]] if adds_bos else []
    last = [roles["eos_token"]] if keys.get("add_eos_token") else []
    backend.post_processor = processors.TemplateProcessing(
        single=[*first, "$A", *last], special_tokens=[(token, vocab[token]) for token in {*first, *last}]
    )
    return backend


def _merges_by_score(vocab: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    ranked = sorted(vocab, key=lambda token: -scores[vocab[token]])
    splits = ((token[:cut], token[cut:]) for token in ranked for cut in range(len(token) - 1, 0, -1))
    return [(left, right) for left, right in splits if left in vocab and right in vocab]


def _sentencepiece(vocab: dict[str, int], merges: list[Any], unknown: str | None, prefix: bool) -> Tokenizer:
    backend = Tokenizer(models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE)] * prefix + [normalizers.Replace(" ", _SPACE)]
    )
    joins = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(joins + [decoders.Strip(" ", left=1)] * prefix)
    return backend
