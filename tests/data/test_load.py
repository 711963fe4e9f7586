import json
import tracemalloc

import pytest

from lowprec.data import DatasetConfig
from lowprec.data.config import Template
from lowprec.data.load import load_examples
from lowprec.errors import ConfigError
from lowprec.readers.files import read_records
from lowprec.readers.sources import list_files
from tests.data.chat_styles import chat, make_tokenizer, trained_texts, write_jsonl

TOKENIZER = make_tokenizer()


@pytest.fixture
def load(tmp_path):
    def load(*records, name="data.jsonl", **options):
        return load_examples(DatasetConfig(write_jsonl(tmp_path / name, *records), **options), TOKENIZER, None)

    return load


SHAREGPT = [{"from": "system", "value": "S"}, {"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]


@pytest.mark.parametrize(
    ("record", "options", "messages"),
    [
        ({"Question": "Q", "ANSWER": 42}, {}, chat("Q", "42")),
        ({"prompt": "Q", "completion": "A", "system": "S"}, {}, chat("Q", "A", system="S")),
        ({"prompt": chat("Q"), "completion": chat("Q", "A")[1:]}, {}, chat("Q", "A")),
        ({"instruction": "Q", "input": "I", "output": "A", "text": "all"}, {}, chat("Q\n\nI", "A")),
        ({"instruction": "Q", "input": float("nan"), "output": "A"}, {}, chat("Q", "A")),
        ({"instruction": "Q", "context": "C", "response": "A"}, {}, chat("Q\n\nC", "A")),
        ({"instruction": "Q", "instances": [{"input": "I", "output": "A"}]}, {}, chat("Q\n\nI", "A")),
        ({"conversations": SHAREGPT}, {}, chat("Q", "A", system="S")),
        ({"conversations": SHAREGPT}, {"system": "T"}, chat("Q", "A", system="T")),
        ({"messages": json.dumps(chat("Q", "A"))}, {}, chat("Q", "A")),
        ({"Ask": "Q", "answer": "A"}, {"column_map": {"input": "ASK"}}, chat("Q", "A")),
        ({"input": "A", "output": "Q"}, {"column_map": {"input": "output", "output": "input"}}, chat("Q", "A")),
        (
            {"Unit price": "{5}", "x": [{"Y": "A"}], "gone": None},
            {"template": Template("${unit price}{gone} {{kept}}", '{"a": {"b": "{x[0].y}{x.0.y}"}}')},
            chat("${5} {kept}", '{"a": {"b": "AA"}}'),
        ),
    ],
)
def test_each_layout_is_the_conversation_it_means(load, record, options, messages):
    (example,) = load(record, **options)
    assert TOKENIZER.decode(example.input_ids) == TOKENIZER.apply_chat_template(messages, tokenize=False)
    assert trained_texts(example, TOKENIZER) == [messages[-1]["content"] + "<|im_end|>"]


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"en": "a", "fr": "b"}, {}, r"\(en, fr\).*dataset.column_map.input=en dataset.column_map.output=fr"),
        ({"question": "a", "text": "b"}, {}, "dataset.column_map.output=text"),
        ({"question": "a", "answer": "b", "solution": "c"}, {}, "answer, solution"),
        ({"input": "a", "output": {"x": 1}}, {}, "output is a dict"),
        ({"input": "a", "output": "\ud83d"}, {}, "half of a character"),
        ({"a": "b"}, {"column_map": {"text": "c"}}, "names 'c', but the columns are a"),
        ({"a": "b"}, {"template": Template("{a.__class__}", "b")}, "finds no '__class__'"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, {}, "unknown role 'narrator'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, {}, "not text"),
        ({"messages": chat(*"ab" * 501)}, {}, "1,000 messages"),
        ({"text": "a"}, {"system": "S"}, "no place for a system prompt"),
    ],
)
def test_an_unclear_record_is_refused_with_its_line(load, record, options, message):
    with pytest.raises(ConfigError, match=f"data.jsonl, line 1.*{message}"):
        load(record, **options)


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    write_jsonl(tmp_path / "train.jsonl")
    with pytest.raises(ConfigError, match="No such data file.*Did you mean .*train.jsonl"):
        load_examples(DatasetConfig(str(tmp_path / "trian.jsonl")), TOKENIZER, None)


def test_a_hub_name_goes_to_the_datasets_library(monkeypatch):
    import datasets

    def load_dataset(path, name, *, split, revision):
        if (path, name, split, revision) != ("owner/sums", "main", "test", "v1"):
            raise ValueError("no such split")
        return datasets.Dataset.from_list([{"Question": "Q", "Answer": "A"}])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    (example,) = load_examples(DatasetConfig("owner/sums", "main", "test", "v1"), TOKENIZER, None)
    assert trained_texts(example, TOKENIZER) == ["A<|im_end|>"]
    with pytest.raises(ConfigError, match="hub dataset: no such split"):
        load_examples(DatasetConfig("owner/sums"), TOKENIZER, None)


def pairs(count):
    return [{"input": f"Q{n}", "output": f"A{n}"} for n in range(count)]


def test_the_fingerprint_follows_content_and_labels_not_the_path(load):
    first = load(*pairs(3)).fingerprint
    assert load(*pairs(3), name="moved.jsonl").fingerprint == first
    assert load(*pairs(9), max_examples=3).fingerprint == first
    others = [load(*pairs(3)[::-1]), load(*pairs(3), train_on_input=True), load(*pairs(3)).subset([0, 1])]
    assert len({first, *(examples.fingerprint for examples in others)}) == 4


def test_a_split_is_a_seeded_partition(load):
    examples = load(*pairs(20))

    def answers(part):
        return [trained_texts(example, TOKENIZER)[0] for example in part]

    train, val = examples.split(0.25, seed=1)
    assert (len(train), len(val)) == (15, 5)
    assert sorted(answers(train) + answers(val)) == sorted(answers(examples))
    assert answers(val) == answers(examples.split(0.25, seed=1)[1]) != answers(examples.split(0.25, seed=2)[1])
    assert len(examples.split(0.001, seed=0)[1]) == 1
    with pytest.raises(ConfigError, match="leaves none"):
        examples.subset([0]).split(0.5, seed=0)


def test_tokens_are_not_kept_in_memory(load):
    load(*pairs(1))
    tracemalloc.start()
    examples = load(*[{"text": "word " * 200}] * 300)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < examples.lengths.sum()  # under a byte a token


def test_the_bundled_data_has_one_style_and_a_disjoint_validation_set():
    train, val = ([record for _, record in read_records(*list_files(name).files)] for name in ("sample", "sample_val"))
    assert len({record["input"] for record in train + val}) == len(train) + len(val) == 176
    for record in train + val:
        short, why = record["output"].split("\n")
        assert short.startswith("Short answer: ") and why.startswith("Why: ")


def test_bare_messages_are_not_taken_for_plain_text(load):
    for records in ([chat("Q", "A")], chat("Q", "A")):
        with pytest.raises(ConfigError, match='single message.*"messages".*column_map.text=content'):
            load(*records)
    assert len(load(*chat("Q", "A"), column_map={"text": "content"})) == 2


def test_the_summary_names_columns_that_are_not_used(load, capsys):
    load({"text": "A fine film", "stars": 5})
    assert "(text=text; not using stars)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "suffix"), [("Title\r\nInput\tOutput \r\nQ\tA\r\n", ".tsv"), ('{"input": "Q", "output": "A"}\n', ".jsonl")]
)
def test_records_in_a_txt_file_are_not_taken_for_prose(tmp_path, text, suffix):
    (path := tmp_path / "data.txt").write_text(text, newline="")
    with pytest.raises(ConfigError, match=f"Rename it to {suffix}"):
        load_examples(DatasetConfig(str(path)), TOKENIZER)
    assert len(load_examples(DatasetConfig(str(path), column_map={"text": "text"}), TOKENIZER)) == 1
