import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, ByT5Tokenizer

from lowprec.chat.prompts import prompt_ids
from lowprec.data import DatasetConfig
from lowprec.data.load import load_examples
from lowprec.errors import ConfigError
from tests.data.chat_styles import CHATML, QWEN3, STYLES, chat, make_tokenizer, trained_texts, write_jsonl

TOKENIZERS = {name: make_tokenizer(template, bos) for name, (template, _, bos) in STYLES.items()}
NO_THOUGHT = "<think>\n\n</think>\n\n"


# Words that also occur in the templates, so that searching for an answer's text would find the wrong place.
TEXTS = st.lists(st.sampled_from(["user", "assistant", "model", "é", "日本", "Yes", "a\nb", "[/INST]"]), min_size=1)


@pytest.mark.parametrize("style", STYLES)
@settings(derandomize=True, max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(turns=st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=4), system=st.sampled_from([None, "Be brief."]))
def test_every_answer_and_its_end_token_is_trained_and_nothing_else(load, style, turns, system):
    tokenizer, texts = TOKENIZERS[style], [" ".join(words) for turn in turns for words in turn]
    (example,) = load(tokenizer, {"messages": chat(*texts, system=system)})

    expected = [(" " if style == "mistral" else "") + answer + STYLES[style][1] for answer in texts[1::2]]
    if style == "qwen3":
        expected[-1] = NO_THOUGHT + expected[-1]
    assert trained_texts(example, tokenizer) == expected
    if style == "gemma" and system:  # it has no system role
        texts[0], system = f"{system}\n\n{texts[0]}", None
    assert example.input_ids.tolist() == tokenizer.apply_chat_template(chat(*texts, system=system))["input_ids"]


@pytest.mark.parametrize(("template", "bos"), [(STYLES["llama3"][0], True), (CHATML, True), (None, True)])
def test_one_bos_and_the_same_prompt_in_training_and_generation(load, template, bos):
    tokenizer = make_tokenizer(template, bos)
    (example,) = load(tokenizer, {"input": "Hi", "output": "Hello"}, system="Be brief.")
    ids, prompt = example.input_ids.tolist(), prompt_ids(tokenizer, "Hi", "Be brief.")
    assert ids[0] == tokenizer.bos_token_id and ids.count(ids[0]) == 1
    assert ids[: len(prompt)] == prompt
    assert (example.labels != -100).nonzero()[0] == len(prompt)
    assert tokenizer.decode(prompt_ids(tokenizer, "<s>Hi", chat=False)) == "<s>Hi"
    assert tokenizer.decode(prompt_ids(tokenizer, "Hi", chat=False)) == "<s>Hi"


def simple_template(close: str) -> str:
    turn = "{{ 'Q: ' ~ m.content ~ '\nA: ' if m.role == 'user' else m.content ~ " + close + " }}"
    return "{% for m in messages %}" + turn + "{% endfor %}"


def test_a_token_that_would_merge_prompt_and_answer_is_split_as_generation_splits_it(load):
    tokenizer = make_tokenizer(simple_template("eos_token"))
    (example,) = load(tokenizer, {"input": "Ok?", "output": "Yes"})
    assert example.input_ids.tolist() == prompt_ids(tokenizer, "Ok?") + tokenizer("Yes</s>")["input_ids"]
    assert trained_texts(example, tokenizer) == ["Yes</s>"]
    assert example.labels[-1] == tokenizer.pad_token_id


@pytest.mark.parametrize(
    "template", [simple_template("'\n'"), simple_template("'\n'") + "{{ '' if add_generation_prompt else eos_token }}"]
)
def test_a_template_that_leaves_turns_open_still_learns_to_stop(load, template):
    tokenizer = make_tokenizer(template)
    (example,) = load(tokenizer, {"messages": chat("a", "b", "c", "d")})
    assert trained_texts(example, tokenizer) == ["b\n", "d\n</s>"]


def test_the_end_token_is_trained_behind_another_closing_token(load):
    tokenizer = make_tokenizer(simple_template("'<|im_end|>' ~ eos_token"))
    (example,) = load(tokenizer, {"messages": chat("a", "b", "c", "d")})
    assert trained_texts(example, tokenizer) == ["b<|im_end|></s>", "d<|im_end|></s>"]


def test_a_generation_prompt_that_opens_a_thought(load):
    tokenizer = make_tokenizer(CHATML.replace("assistant\n'", "assistant\n<think>\n'"))
    (example,) = load(tokenizer, {"messages": chat("a", "b", "c", "d")})
    assert trained_texts(example, tokenizer) == ["b<|im_end|>", "d<|im_end|>"]


def test_a_tokenizer_without_offsets(load):
    tokenizer = ByT5Tokenizer()
    (example,) = load(tokenizer, {"messages": chat("a", "b", "c", "d")})
    assert trained_texts(example, tokenizer) == ["b</s>", "d</s>"]


def test_a_base_model_gets_a_plain_template_that_is_saved_with_it(load, tmp_path):
    tokenizer = make_tokenizer(None)
    load(tokenizer, {"text": "plain text needs none"})
    assert tokenizer.chat_template is None
    (example,) = load(tokenizer, {"input": "Hi", "output": "Hello"})
    assert tokenizer.decode(example.input_ids) == "### User:\nHi\n\n### Assistant:\nHello</s>\n"
    assert trained_texts(example, tokenizer) == ["Hello</s>"]
    tokenizer.save_pretrained(tmp_path / "saved")
    saved = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert saved.decode(prompt_ids(saved, "Hi")) == "### User:\nHi\n\n### Assistant:\n"


CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
TOOL_USE = [
    {"role": "user", "content": [{"type": "text", "text": "Add"}, {"type": "text", "text": " it"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "Hmm"},
    {"role": "tool", "content": "2", "tool_call_id": "1"},
    {"role": "assistant", "content": "Two"},
    *chat("Thanks", "Bye"),
]


@pytest.mark.parametrize(
    ("template", "call", "last"),
    [(QWEN3, "<call>{}</call>", NO_THOUGHT), (CHATML, "<think>\nHmm\n</think>\n\n<tool_call>\n{}\n</tool_call>", "")],
)
def test_tool_calls_are_trained_and_their_results_are_not(load, template, call, last):
    tokenizer = make_tokenizer(template)
    (example,) = load(tokenizer, {"messages": TOOL_USE, "tools": [{"name": "add", "description": "Sums"}]})
    answers = [call.format('{"name": "add", "arguments": {"a": 1}}'), "Two", f"{last}Bye"]
    assert trained_texts(example, tokenizer) == [f"{answer}<|im_end|>" for answer in answers]
    text = tokenizer.decode(example.input_ids)
    assert "Add it" in text and "Sums" in text and "None" not in text


def test_an_opening_answer_a_weight_of_zero_and_a_closing_question(load):
    messages = chat("unused", "Welcome", "a", "skipped", "b", "Done", "c")[1:]
    messages[2]["weight"] = 0
    (example,) = load(TOKENIZERS["chatml"], {"messages": messages})
    assert trained_texts(example, TOKENIZERS["chatml"]) == ["Welcome<|im_end|>", "Done<|im_end|>"]


def test_train_on_input_trains_all_but_the_first_token(load):
    (example,) = load(TOKENIZERS["chatml"], {"input": "a", "output": "b"}, train_on_input=True)
    assert example.labels.tolist() == [-100, *example.input_ids[1:].tolist()]


def test_truncated_and_dropped_examples_are_counted(load, capsys):
    pairs = [("a", "b"), ("a", "b" * 99), ("a" * 99, "b"), ("a", " "), ("a", None)]
    records = [{"input": question, "output": answer} for question, answer in pairs]
    examples = load(TOKENIZERS["mistral"], *records, max_seq_len=50, context=30)
    assert (examples.lengths.tolist(), examples.trained.tolist()) == ([19, 30], [3, 14])
    summary = capsys.readouterr().err
    assert "2 examples, 49 tokens, 35% trained; 1 truncated to 30 tokens; 1 dropped, as no answer" in summary
    assert "2 dropped for an empty" in summary
    with pytest.raises(ConfigError, match="no examples.*raise max_seq_len"):
        load(TOKENIZERS["mistral"], *records, max_seq_len=5)


def test_a_conversation_that_the_template_rejects_names_its_line(load):
    with pytest.raises(ConfigError, match="line 2.*roles must alternate"):
        load(TOKENIZERS["gemma"], {"messages": chat("a", "b")}, {"messages": [*chat("a"), *chat("a", "b")]})


@pytest.mark.sweep
@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("words", [1, 5, 40_000])
def test_long_text_is_cut_into_windows_that_lose_nothing(tmp_path, bos, words):
    tokenizer, text = make_tokenizer(None, bos), "é Yes\n" * words
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    for source in (str(tmp_path / "a.txt"), write_jsonl(tmp_path / "a.jsonl", {"text": text})):
        examples = load_examples(DatasetConfig(source, max_seq_len=700), tokenizer, None)
        joined = [token for example in examples for token in example.input_ids[bos:].tolist()]
        assert joined == tokenizer(text + "</s>", add_special_tokens=False)["input_ids"]
        assert set(examples.lengths[:-1]) <= {700}
        assert (examples.trained == examples.lengths - 1).all()
