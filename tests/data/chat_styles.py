"""Small tokenizers with chat templates written for these tests, in the styles of five model families."""

import itertools
import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

CHATML = """
{%- if messages[0].role != 'system' %}{{ '<|im_start|>system\nBe kind.<|im_end|>\n' }}{% endif %}
{%- for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\n' ~ m.content ~ '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

LLAMA3 = """
{%- macro head(role) %}{{ '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' }}{% endmacro %}
{{- bos_token }}
{%- for m in messages %}{{ head(m.role) ~ (m.content | trim) ~ '<|eot_id|>' }}{% endfor %}
{%- if add_generation_prompt %}{{ head('assistant') }}{% endif %}"""

GEMMA = """
{{- bos_token }}
{%- for m in messages %}
  {%- if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('roles must alternate') }}{% endif %}
  {{- '<start_of_turn>' ~ loop.cycle('user', 'model') ~ '\n' ~ (m.content | trim) ~ '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""

# The system prompt joins the user's message only while that message is the last one.
MISTRAL = """
{{- bos_token }}
{%- for m in messages %}
  {%- if m.role == 'user' %}
    {%- set lead = messages[0].content ~ '\n\n' if loop.last and messages[0].role == 'system' else '' %}
    {{- '[INST] ' ~ lead ~ m.content ~ '[/INST]' }}
  {%- elif m.role == 'assistant' %}{{ ' ' ~ (m.content | trim) ~ eos_token }}{% endif %}
{%- endfor %}"""

# Only answers after the last user message keep their reasoning.
QWEN3 = """
{%- if tools %}{{ '<|im_start|>system\n' ~ (tools | tojson) ~ '<|im_end|>\n' }}{% endif %}
{%- for m in messages %}
  {{- '<|im_start|>' ~ m.role ~ '\n' }}
  {%- set current = not messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}
  {%- if m.role == 'assistant' and current and (loop.last or m.reasoning_content) %}
    {{- '<think>\n' ~ (m.reasoning_content or '') ~ '\n</think>\n\n' }}
  {%- endif %}
  {{- m.content }}
  {%- for call in m.tool_calls or [] %}{{ '<call>' ~ (call.function | tojson) ~ '</call>' }}{% endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

# Template, the token that ends an answer, and whether the tokenizer adds BOS.
STYLES = {
    "chatml": (CHATML, "<|im_end|>", False),
    "llama3": (LLAMA3, "<|eot_id|>", True),
    "gemma": (GEMMA, "<end_of_turn>", True),
    "mistral": (MISTRAL, "</s>", True),
    "qwen3": (QWEN3, "<|im_end|>", False),
}
CONTROL = (
    "<s> </s> <|im_start|> <|im_end|> <|start_header_id|> <|end_header_id|> <|eot_id|> <start_of_turn> <end_of_turn>"
)


def make_tokenizer(template=CHATML, bos=False, merges_spaces=False) -> PreTrainedTokenizerFast:
    """A token a byte, except that " Y" is one, and on request "\\n\\n" and " L". The pad token is the end token."""
    merges = [("Ġ", "Y"), ("Ċ", "Ċ"), ("Ġ", "L")] if merges_spaces else [("Ġ", "Y")]
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(CONTROL.split())
    if bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", len(symbols))])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def trained_texts(example, tokenizer) -> list[str]:
    """Each run of trained tokens, decoded."""
    runs = itertools.groupby(example.labels.tolist(), key=lambda label: label != -100)
    return [tokenizer.decode(list(labels)) for trained, labels in runs if trained]


def write_jsonl(path, *records) -> str:
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return str(path)


def chat(*texts: str, system: str | None = None) -> list[dict]:
    turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def tool(name, description, parameter):
    schema = {"type": "object", "properties": {parameter: {"type": "string", "description": "A name"}}}
    function = {"name": name, "description": description, "parameters": schema | {"required": [parameter]}}
    return {"type": "function", "function": function}


def call(identity, name, **arguments):
    return {"id": identity, "type": "function", "function": {"name": name, "arguments": arguments}}
