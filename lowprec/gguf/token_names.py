"""Tokens that llama.cpp and its converter know by their names, whatever a file or a config says of them."""

from collections.abc import Sequence

from gguf import TokenType

_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<|endoftext|>"),
    *("<|end_of_text|>", "<end_of_turn>", "<end_of_utterance>", "<eos>", "<turn|>", "<|tool_response>", "</s>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
    "<｜end▁of▁sentence｜>",
    # In code models, these begin another file or repository, or pad one.
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<|fim_repo|>", "<fim-repo>", "<|repo_name|>", "<reponame>"),
    "<|file_sep|>",
}
# With either pair, `<|end|>` closes one message of an answer that goes on.
_ENDS_OF_CHANNELS = ({"<|return|>", "<|call|>"}, {"<|calls|>", "<|flush|>"})

# Gemma 4's marks of reasoning and calls. llama.cpp leaves a CONTROL token out of the text that its parser reads.
VISIBLE_MARKS = {
    *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"),
    '<|"|>',
}


def end_tokens(tokens: Sequence[str], types: Sequence[int]) -> list[int]:
    """The ids of those that end an answer."""
    found = {token: index for index, token in enumerate(tokens) if token in _ENDS}
    if any(pair <= found.keys() for pair in _ENDS_OF_CHANNELS):
        found.pop("<|end|>", None)
    if "</s>" in found and ("<|tool_response>" in found or types[found["</s>"]] != TokenType.CONTROL):
        del found["</s>"]  # there it is HTML's tag
    return list(found.values())
