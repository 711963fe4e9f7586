"""llama.cpp's names for the ways to split text before byte-level BPE, each with the definition that it stands for."""

from dataclasses import dataclass
from typing import Any

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"


def _words(digits: str, marks: bool = False) -> str:
    """With `marks`, an accent or a vowel sign stays in its word."""
    word, letters = (r"[\p{L}\p{M}]+", r"\p{L}\p{M}") if marks else (r"\p{L}+", r"\p{L}")
    return "|".join([_CONTRACTIONS, _LEAD + word, digits, rf" ?[^\s{letters}\p{{N}}]+[\r\n]*", _SPACES])


def _cased_words(suffix: str, digits: str) -> str:
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}", f"{_LEAD}{_UPPER}+{_LOWER}*{suffix}"]
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES])


@dataclass(frozen=True)
class PreTokenizer:
    names: tuple[str, ...]  # the first is written; llama.cpp treats the others alike
    patterns: tuple[str, ...]  # applied in turn, each match becoming a piece
    ignore_merges: bool = False  # a piece that is a token is taken whole
    nfc: bool = False  # the family's own tokenizer normalizes first, which llama.cpp leaves out


PRE_TOKENIZERS = (
    PreTokenizer(("gpt-2", "phi-2"), (_GPT2,)),
    PreTokenizer(("smollm", "starcoder", "refact"), (_DIGIT, _GPT2)),
    PreTokenizer(("llama-bpe", "llama3", "llama-v3", "lfm2"), (_words(_DIGIT + "{1,3}"),), ignore_merges=True),
    PreTokenizer(("dbrx", "smaug-bpe"), (_words(_DIGIT + "{1,3}"),)),
    PreTokenizer(("qwen2", "deepseek-r1-qwen"), (_words(_DIGIT),), nfc=True),
    PreTokenizer(("qwen35",), (_words(_DIGIT, marks=True),), nfc=True),
    PreTokenizer(("tekken", "pixtral"), (_cased_words("", _DIGIT),), ignore_merges=True),
    PreTokenizer(("gpt-4o",), (_cased_words(_CONTRACTIONS + "?", _DIGIT + "{1,3}"),)),
)


def steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The parts of a tokenizer.json normalizer or pre-tokenizer, with sequences flattened."""
    if component is None or component["type"] != "Sequence":
        return [component] if component else []
    return [step for part in component.get("pretokenizers", component.get("normalizers", [])) for step in steps(part)]


def identify(definition: dict[str, Any]) -> PreTokenizer | None:
    """The entry that splits text as this tokenizer.json does."""
    parts = steps(definition["pre_tokenizer"])
    if not parts or parts[-1]["type"] != "ByteLevel" or parts[-1]["add_prefix_space"]:
        return None
    if any(step["type"] != "NFC" for step in steps(definition["normalizer"])):
        return None
    patterns = [_pattern(step) for step in parts[:-1]] + [_GPT2] * parts[-1]["use_regex"]
    key = tuple(patterns), definition["model"]["ignore_merges"]
    return next((entry for entry in PRE_TOKENIZERS if (entry.patterns, entry.ignore_merges) == key), None)


def _pattern(step: dict[str, Any]) -> str | None:
    if step["type"] == "Digits" and step["individual_digits"]:
        return _DIGIT
    # The patterns match every character, so dropping what lies between matches is the same as isolating them.
    if step["type"] == "Split" and (step["behavior"], step["invert"]) in (("Isolated", False), ("Removed", True)):
        return step["pattern"].get("Regex")
    return None
