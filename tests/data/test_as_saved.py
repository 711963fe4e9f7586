"""A table as people save it gives the result of a clean one."""

import csv
import datetime
import tracemalloc

import datasets
import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lowprec.data import DatasetConfig
from lowprec.data.load import load_examples
from lowprec.errors import ConfigError
from lowprec.readers.files import read_records
from lowprec.readers.sheets import other_sheets, xlsx_sheets
from tests.data.chat_styles import CHATML, make_tokenizer, write_jsonl

TOKENIZER = make_tokenizer(CHATML)
seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


def cells(path):
    return [list(record.values()) for _, record in read_records(path)]


def loaded(tmp_path, answers, column="answer", **options):
    rows = [{"question": f"Q{n}", column: answer} for n, answer in enumerate(answers)]
    return load_examples(DatasetConfig(write_jsonl(tmp_path / "a.jsonl", *rows)), TOKENIZER, keep_cases=True, **options)


def test_a_label_has_its_commonest_spelling(tmp_path, capsys):
    billing = ["Billing", "billing", "BILLING", " billing", "Billing.", "ｂｉｌｌｉｎｇ"]
    messy = loaded(tmp_path, [*billing, "card_lost", "Card lost", "card_lost"])
    assert "'BILLING' as 'billing'" in capsys.readouterr().err
    assert messy.answers.labels == ["billing", "card_lost"]
    assert messy.fingerprint == loaded(tmp_path, ["billing"] * 6 + ["card_lost"] * 3).fingerprint


def test_a_test_file_takes_the_trained_spellings(tmp_path):
    examples = loaded(tmp_path, ["BILLING", "refund ", "new"], labels=["Billing", "Refund", "Other"])
    assert [case.expected for case in examples.cases()] == ["Billing", "Refund", "new"]


@pytest.mark.parametrize(
    "answers",
    [
        ["Paris", "paris", *(f"City {n}" for n in range(9))],
        ["We will call you. ", "we will call you."] * 5,
        [f"+44 20 7946 {n:04}" for n in range(20)],
        [f"555-010-000{n}" for n in range(3)] * 5,
        [f"{name}@example.com" for name in "ab"] * 5,
        [f"{name} Smith" for name in "ABCDEFGHIJ"] * 2,
        ["none"] * 100 + [f"{name} Smith" for name in "ABCDEFGHIJ"],
        ["I am Bob"] * 3,
        [f"{name} Smith" for name in "ABCDE"] * 3 + [f"{name} Smith" for name in "FGHIJ"],
        ["PIN 4821", "pw hunter2", "Door code 90210#"] * 2,
        [str(a + b) for a in range(10) for b in range(10)],
    ],
)
def test_other_answers_are_neither_labels_nor_altered(tmp_path, answers):
    examples = loaded(tmp_path, answers)
    assert examples.answers.labels is None and [case.expected for case in examples.cases()] == answers


@pytest.mark.parametrize(
    ("answers", "column"),
    [(["yes", "no"] * 2, "answer"), ([*"abcdef"] * 2, "label"), ([*"abcdefghij"] * 3 + ["rare"], "answer")],
)
def test_a_small_set_of_classes_is_labels(tmp_path, answers, column):
    assert loaded(tmp_path, answers, column).answers.labels == sorted(set(answers))


def test_a_few_more_rows_leave_a_model_its_other_labels(tmp_path):
    assert loaded(tmp_path, ["a", "d"]).answers.labels_after(["a", "b", "c"]) == ["a", "b", "c", "d"]
    assert loaded(tmp_path, ["x", "y"] * 2).answers.labels_after(["a", "b", "c"]) == ["a", "b", "c", "x", "y"]
    assert loaded(tmp_path, ["refund"] * 12).answers.labels_after(["a", "b"]) == ["a", "b", "refund"]
    assert loaded(tmp_path, [f"It is on page {n}." for n in range(9)]).answers.labels_after(["a", "b"]) is None


@pytest.mark.parametrize(("question", "are_labels"), [("I fly to {}.", False), ("Oslo or Rome? I like {}.", True)])
def test_answers_that_are_copied_from_their_question_are_an_open_set(tmp_path, question, are_labels):
    rows = [
        {"question": f"{n}. {question.format(city)}", "answer": city} for n in range(4) for city in ("Oslo", "Rome")
    ]
    examples = load_examples(DatasetConfig(write_jsonl(tmp_path / "a.jsonl", *rows)), TOKENIZER, keep_cases=True)
    assert (examples.answers.labels is not None) == are_labels


def test_the_templates_text_around_an_answer_is_not_trained_twice(tmp_path):
    wrapped = loaded(tmp_path, ["<|im_start|>assistant\nyo<|im_end|>\n<|im_start|>", "yo<|im_end|>"])
    assert [case.expected for case in wrapped.cases()] == ["yo", "yo"]


@seeded
@given(st.lists(st.lists(st.text('a" ,', min_size=1).filter(str.strip), min_size=2, max_size=2), max_size=5))
def test_a_tsv_with_no_quoting_keeps_its_quotes(tmp_path, rows):
    rows = [['"Open', "x"], *rows, ['shut"', "y"]]
    (tmp_path / "a.tsv").write_text("".join("\t".join(row) + "\n" for row in [["text", "label"], *rows]))
    assert cells(tmp_path / "a.tsv") == rows


@seeded
@given(st.lists(st.lists(st.text('a"\n\t', min_size=1).map("b{}".format), min_size=2, max_size=2), max_size=5))
def test_a_quoted_tsv_is_read_as_written(tmp_path, rows):
    rows = [*rows, ["two\nlines", '"x" y']]
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows([["text", "label"], *rows])
    assert cells(tmp_path / "a.tsv") == rows


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def test_a_merged_cell_reaches_each_row_and_hidden_rows_are_named(tmp_path, capsys):
    book = workbook(["Tickets"], ["text", "label"], ["a", "x"], ["b"], ["c", "y"])
    for merged in ("A1:B1", "B3:B4"):
        book.active.merge_cells(merged)
    book.active.row_dimensions[5].hidden = True
    book.save(tmp_path / "a.xlsx")
    assert cells(tmp_path / "a.xlsx") == [["a", "x"], ["b", "x"], ["c", "y"]]
    assert "1 hidden row(s) are read too: row 5." in capsys.readouterr().err


def test_both_readers_of_workbooks_agree(tmp_path):
    when = datetime.datetime(2024, 2, 1, 9, 30)
    book = workbook([], [None, "a_x000D_\nb", 7, 0.5, True, when, when.date(), when.time(), "#N/A", "=1+1"], [None, 1])
    book.active.merge_cells("C2:C3")
    book.save(tmp_path / "a.xlsx")
    with xlsx_sheets(tmp_path / "a.xlsx") as ours, other_sheets(tmp_path / "a.xlsx") as calamines:
        assert ours["Sheet"](None) == calamines["Sheet"](None)


def test_a_far_cell_costs_no_more_than_a_near_one(tmp_path):
    book = workbook(["text", "label"], ["a", "x"])
    book.active["Z1048576"] = " "
    book.create_sheet("Notes")["XFD1048576"] = "note"
    book.save(tmp_path / "a.xlsx")
    tracemalloc.start()
    try:
        assert cells(tmp_path / "a.xlsx") == [["a", "x"]]
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()


def test_a_class_label_is_its_name(tmp_path, monkeypatch):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["neg", "pos"]))
    table = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [1, 0, -1]}, features)
    table.to_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: table)
    for source in (str(tmp_path / "a.parquet"), "owner/reviews"):
        examples = load_examples(DatasetConfig(source), TOKENIZER, keep_cases=True)
        assert [case.expected for case in examples.cases()] == ["pos", "neg"]


@pytest.mark.parametrize(
    ("header", "row", "question", "answer"),
    [
        (
            "ticket id,created,airline,message,reason",
            "T-{n},2024-01-{n},Air {k},my bag {n} is gone,lost {k}",
            "message",
            "reason",
        ),
        ("no,team,body,when", "{n},team {k},the printer {n} is on fire,1/{n}/2024", "body", "team"),
        ("nr,english,french", "{n},cat {n},le petit chat {n}", "english", "french"),
        ("stars,review,ref", "{k},rather good {n},A{n}", "review", "stars"),
    ],
)
def test_advice_follows_what_the_columns_hold(tmp_path, header, row, question, answer):
    (tmp_path / "a.csv").write_text("\n".join([header, *(row.format(n=n, k=n % 3) for n in range(1, 20))]))
    with pytest.raises(ConfigError, match=f"column_map.input={question} dataset.column_map.output={answer} "):
        load_examples(DatasetConfig(str(tmp_path / "a.csv")), TOKENIZER)


def test_a_percentage_and_a_codes_zeros_are_read_as_shown(tmp_path):
    book = workbook(["a", "b", "c"], [0.075, 501, 1.256])
    for cell, number_format in zip(book.active[2], ("0.0%", "00000", "0.00"), strict=True):
        cell.number_format = number_format
    book.save(tmp_path / "a.xlsx")
    assert cells(tmp_path / "a.xlsx") == [["7.5%", "00501", "1.256"]]


def test_a_label_is_not_learned_from_an_id(tmp_path):
    (tmp_path / "a.csv").write_text("ticket id,label\n1,a\n2,b\n")
    with pytest.raises(ConfigError, match="not a known layout"):
        load_examples(DatasetConfig(str(tmp_path / "a.csv")), TOKENIZER)
