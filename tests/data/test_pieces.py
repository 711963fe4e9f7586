"""Every piece of a record reaches the model, or is named."""

import json

import pyarrow.parquet
import pytest

from lowprec.chat.prompts import prompt_ids
from lowprec.data import DatasetConfig
from lowprec.data.config import Template
from lowprec.data.load import load_examples
from lowprec.errors import ConfigError
from tests.data.chat_styles import CHATML, MISTRAL, QWEN3, call, chat, make_tokenizer, says, tool, trained_texts


def texts(examples, tokenizer):
    return [tokenizer.decode(example.input_ids) for example in examples]


@pytest.mark.parametrize("template", [CHATML, QWEN3])
@pytest.mark.parametrize(
    "answer",
    [
        *({"content": "A", key: "T"} for key in ("reasoning_content", "reasoning", "thinking", "Thought")),
        {"content": [{"type": "thinking", "thinking": "T"}, {"type": "text", "text": "A"}]},
    ],
)
def test_reasoning_is_trained_in_any_spelling(load, template, answer):
    tokenizer = make_tokenizer(template)
    (example,) = load(tokenizer, {"messages": [*chat("Q"), {"role": "assistant"} | answer]})
    assert trained_texts(example, tokenizer) == ["<think>\nT\n</think>\n\nA<|im_end|>"]


def test_a_late_record_that_changes_the_template_changes_the_earlier_ones_too(load):
    opens_a_thought = CHATML.replace("assistant\n'", "assistant\n<think>'")
    records = [{"input": "Q", "output": "<think>T</think>A"}, {"input": "Q", "output": "A"}]
    found = [
        sorted(example.labels.tolist() for example in load(make_tokenizer(opens_a_thought), *order))
        for order in (records, records[::-1])
    ]
    assert found[0] == found[1]


def test_a_system_prompt_is_where_generation_puts_it(load):
    tokenizer = make_tokenizer(MISTRAL, bos=True)
    (example,) = load(tokenizer, {"system": "S", "input": "Q", "output": "A"})
    assert texts([example], tokenizer) == ["<s>[INST] S\n\nQ[/INST] A</s>"]
    assert tokenizer.decode(prompt_ids(tokenizer, "Q", "S")) == "<s>[INST] S\n\nQ[/INST]"


def test_a_call_is_trained_under_named_templates_without_a_list_of_tools(load):
    tokenizer = make_tokenizer({"default": CHATML, "tool_use": QWEN3})
    messages = [*chat("Q"), says("assistant", "", tool_calls=[call("1", "add", a=1)])]
    bare, offered = load(tokenizer, {"messages": messages}, {"messages": messages, "tools": [tool("add", "Sums", "a")]})
    written = '{"name": "add", "arguments": {"a": 1}}'
    assert trained_texts(bare, tokenizer) == [f"<tool_call>\n{written}\n</tool_call><|im_end|>"]
    assert trained_texts(offered, tokenizer)[0].endswith(f"<call>{written}</call><|im_end|>")
    assert tokenizer.chat_template["tool_use"] == QWEN3


@pytest.mark.parametrize("flag", [{"loss": False}, {"training": False}, {"weight": 0.0}, {"Train": "false"}])
def test_an_answer_that_is_marked_as_context_is_not_trained(load, flag):
    tokenizer, messages = make_tokenizer(), chat("a", "b", "c", "d")
    messages[1] |= flag
    (example,) = load(tokenizer, {"messages": messages})
    assert trained_texts(example, tokenizer) == ["d<|im_end|>"] and "\nb<|im_end|>" in texts([example], tokenizer)[0]


def test_parquet_gives_no_call_the_arguments_of_another(load, tmp_path):
    records = [
        {
            "messages": [*chat("Q"), says("assistant", None, tool_calls=[call("1", "get", **{key: "x"})])],
            "tools": [tool("get", "Gets", key)],
        }
        for key in ("city", "ticker")
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    tokenizer = make_tokenizer(QWEN3)
    from_parquet = texts(load_examples(DatasetConfig(str(tmp_path / "a.parquet")), tokenizer), tokenizer)
    assert from_parquet == texts(load(tokenizer, *records), tokenizer)
    assert '"arguments": {"city": "x"}' in from_parquet[0] and "ticker" not in from_parquet[0]


@pytest.mark.parametrize(
    ("record", "messages"),
    [
        ({"messages": [says("user", [{"type": "text", "value": "Q"}]), says("assistant", "A")]}, chat("Q", "A")),
        ({"instruction": "Q", "output": "A", "history": [["q", "a"]]}, chat("q", "a", "Q", "A")),
        ({"query": "Q", "response": "A", "history": '[["q", "a"]]', "system": "S"}, chat(*"qaQA", system="S")),
        ({"instruction": "Q", "output": "A", "history": []}, chat("Q", "A")),
    ],
)
def test_parts_and_history_are_read(load, record, messages):
    tokenizer = make_tokenizer()
    (example,) = load(tokenizer, record)
    assert texts([example], tokenizer) == [tokenizer.apply_chat_template(messages, tokenize=False)]
    assert len(trained_texts(example, tokenizer)) == len(messages) // 2


@pytest.mark.parametrize(
    ("record", "options", "said"),
    [
        ({"messages": [says("user", "Q", mood="calm"), says("assistant", "A")]}, {}, "keys of messages: mood."),
        ({"messages": [says("user", "Q"), says("assistant", "A", weight=0.5)]}, {}, "keys of messages: weight."),
        ({"messages": [says("user", "Q", name="Zoe"), says("assistant", "A")]}, {}, "leaves out a speaker's name"),
        ({"messages": chat("a", "", "c", "d")}, {}, "In 1 record(s), an answer is empty"),
        ({"messages": chat("Q", "A", system="S")}, {"system": "T"}, "own system prompt is replaced"),
        ({"input": "Q", "output": "A", "history": "smoker"}, {}, "not using history"),
        ({"input": "Q", "output": "A", "tools": ["hammer"]}, {}, "not using tools"),
        ({"input": "Q", "output": "A"}, {"template_args": {"mood": 1}}, "template_args.mood is not used"),
    ],
)
def test_what_is_not_used_is_named(load, capsys, record, options, said):
    load(make_tokenizer(), record, **options)
    assert said in capsys.readouterr().err


def test_a_loss_that_depends_on_the_text_is_counted(load, capsys):
    tokenizer = make_tokenizer(CHATML.replace("m.content", "m.content.split('###')[0]"))
    load(tokenizer, *({"input": "Q", "output": answer} for answer in ("A", "A ### lost", "B ### gone")))
    assert "In 2 record(s), the chat template leaves out a message (first: " in capsys.readouterr().err


GOOD, BAD = says("assistant", "good"), says("assistant", "bad")
PREFERENCES = [
    [{"prompt": "Q", "completion": "good", "label": True}, {"prompt": "Q", "completion": "bad", "label": False}],
    [{"messages": [*chat("Q"), answer], "kto_tag": answer is GOOD} for answer in (GOOD, BAD)],
    [{"prompt": "Q", "chosen": "good", "rejected": "bad"}],
    [{"conversations": chat("Q"), "chosen": GOOD, "rejected": BAD}],
    [{"rejected_messages": [*chat("Q"), BAD], "chosen_messages": [*chat("Q"), GOOD]}],
    [{"prompt": "Q", "chosen": [*chat("Q"), GOOD], "rejected": [*chat("Q"), BAD]}],
]


@pytest.mark.parametrize("records", PREFERENCES)
def test_preference_data_is_refused_with_advice_that_trains_the_good_answer_only(load, records):
    tokenizer = make_tokenizer()
    with pytest.raises(ConfigError, match="is preference data") as refusal:
        load(tokenizer, *records)
    role, column = str(refusal.value).partition("column_map.")[2].split()[0].split("=")
    examples = load(tokenizer, *records, column_map={role: column})
    assert texts(examples, tokenizer) == [tokenizer.apply_chat_template([*chat("Q"), GOOD], tokenize=False)]


@pytest.mark.parametrize(
    "options", [{"column_map": {"output": "rejected"}}, {"template": Template(output="{rejected}")}]
)
def test_a_rejected_answer_is_never_a_target(load, options):
    with pytest.raises(ConfigError, match="is preference data"):
        load(make_tokenizer(), *PREFERENCES[2], **options)


@pytest.mark.parametrize("item", ['27" monitor', "C:\\new", "two\nlines"])
def test_a_field_can_be_written_as_json_and_one_that_breaks_it_is_counted(load, capsys, item):
    tokenizer, record = make_tokenizer(), {"input": "Q", "item": item}
    load(tokenizer, record, template=Template(output='{"item": "{item}"}'))
    assert "In 1 record(s), a value breaks the JSON of template.output" in capsys.readouterr().err
    (example,) = load(tokenizer, record, template=Template(output='{"item": {item|json}}'))
    assert json.loads(trained_texts(example, tokenizer)[0].removesuffix("<|im_end|>")) == {"item": item}
    assert "breaks the JSON" not in capsys.readouterr().err
