"""The right files and columns are read, and the summary names the others."""

import csv
import datetime

import openpyxl
import pytest

from lowprec.data import DatasetConfig
from lowprec.data.config import Template
from lowprec.data.load import load_examples
from lowprec.errors import ConfigError
from lowprec.readers.files import read_records
from lowprec.training_info.inheritance import inherit_settings
from tests.data.chat_styles import make_tokenizer, trained_texts, write_jsonl

TOKENIZER = make_tokenizer()


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def answers(source, **options) -> list[str]:
    examples = load_examples(DatasetConfig(str(source), **options), TOKENIZER)
    return [trained_texts(example, TOKENIZER)[0].removesuffix("<|im_end|>") for example in examples]


def folder_of(folder, *names):
    """Files that each answer with their own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(folder / name, {"input": "Q", "output": name})
    return folder


def write_csv(path, *rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return str(path)


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        ("training.jsonl", "validation.jsonl"),
        ("myTrainData.jsonl", "myTestData.jsonl"),
        ("trainset/a.jsonl", "Evaluation/a.jsonl"),
        ("data.jsonl", "data_holdout.jsonl"),
        ("contest.jsonl", "dev-1.jsonl"),
    ],
)
def test_a_held_out_file_is_named_and_not_trained(tmp_path, capsys, trained, held_out):
    assert answers(folder_of(tmp_path / "d", trained, held_out)) == [trained]
    summary = capsys.readouterr().err
    assert f"Read: {trained}.\n  Not read (another split; choose one with split=NAME): {held_out}." in summary


def test_a_split_goes_by_any_of_its_spellings(tmp_path):
    folder = folder_of(tmp_path / "d", "training.jsonl", "validation.jsonl")
    assert answers(folder, split="val") == ["validation.jsonl"] and answers(folder, split="train") == ["training.jsonl"]


def test_every_file_of_a_folder_is_read_or_named(tmp_path, capsys):
    folder = folder_of(tmp_path / "d", "a.jsonl", "paper.pdf", "README.md", ".cache/b.jsonl")
    write_workbook(folder / "b.xlsx", Sheet=[["input", "output"], ["Q", "b.xlsx"]])
    (folder / "testing-guide.rst").write_text("_prose")
    (folder / "linked").symlink_to(folder_of(tmp_path / "other", "c.jsonl"))
    (folder / "loop").symlink_to(folder)
    (folder / "gone.csv").symlink_to(tmp_path / "absent")
    assert answers(folder) == ["a.jsonl", "b.xlsx", "c.jsonl", "prose</s>"]
    assert sorted(line.strip() for line in capsys.readouterr().err.splitlines()[1:]) == [
        "Not read (a broken link): gone.csv.",
        "Not read (a link to a folder that is already listed): loop.",
        "Not read (hidden): .cache.",
        "Not read (not a supported type): paper.pdf.",
        "Not read (not data): README.md.",
        "Read: a.jsonl, b.xlsx, linked/c.jsonl, testing-guide.rst.",
    ]


def test_a_glob_names_what_it_matched_and_did_not_read(tmp_path, capsys):
    folder_of(tmp_path, "a.jsonl", "b.jsonl", "c.docx")
    assert answers("*.*", max_examples=1) == ["a.jsonl"]
    summary = capsys.readouterr().err
    assert "Not read (not a supported type): c.docx." in summary and "Not read (past max_examples): b.jsonl." in summary


@pytest.mark.parametrize("label", ["category", "Label", "intent", "class"])
def test_a_text_and_a_word_are_an_input_and_its_output(tmp_path, capsys, label):
    source = write_csv(tmp_path / "a.csv", [label, "text"], ["404", "Not found"], ["lost_card", "Where is it?"])
    assert answers(source) == ["404", "lost_card"]
    assert "as plain text instead, set column_map.text=text" in capsys.readouterr().err
    assert answers(source, column_map={"text": "text"}) == ["ot found</s>", "here is it?</s>"]


@pytest.mark.parametrize("header", ["text,label", "id,text,label", "sentence,label", "id,question,Category"])
@pytest.mark.parametrize("label", ["1", "good"])
def test_the_label_is_the_answer(tmp_path, header, label):
    names = header.split(",")
    assert answers(write_csv(tmp_path / "a.csv", names, ["7", "Fine", label][-len(names) :])) == [label]


def test_two_columns_of_labels_are_not_guessed_between(tmp_path):
    with pytest.raises(ConfigError, match="any of the columns topic, sentiment"):
        answers(write_csv(tmp_path / "a.csv", ["text", "topic", "sentiment"], ["Fine", "a", "b"]))


def test_held_out_data_is_read_as_the_training_data_where_that_fits(tmp_path, capsys):
    settings = {"column_map": {"input": "answer", "output": "question"}, "system": "S", "template_args": {"x": 1}}
    trained = DatasetConfig("train.csv", **settings)
    same = write_csv(tmp_path / "a.csv", ["question", "answer"], ["Q", "A"])
    assert inherit_settings(DatasetConfig(same), trained) == DatasetConfig(same, **settings)
    assert "read with the training data's column_map, system, template_args" in capsys.readouterr().err

    other = write_csv(tmp_path / "b.csv", ["input", "output"], ["Q", "A"])
    assert inherit_settings(DatasetConfig(other), trained) == DatasetConfig(other, system="S", template_args={"x": 1})
    own = DatasetConfig(same, column_map={"input": "question"}, system="T", template_args={"x": 2})
    prose = DatasetConfig(write_csv(tmp_path / "c.csv", ["text"], ["Words"]))
    assert [inherit_settings(cfg, trained) for cfg in (own, prose)] == [own, prose]
    templated = DatasetConfig("train.csv", template=Template("{answer}?", "{question}!"))
    assert inherit_settings(DatasetConfig(same), templated).template == templated.template


def test_a_workbook_is_read_as_its_csv_would_be(tmp_path, capsys):
    cells = ["007", 3, 0.1 + 0.2, True, datetime.date(2024, 2, 1), "two\nlines", None]
    written = ["007", "3", "0.3", "TRUE", "2024-02-01", "two\nlines", ""]
    table = [["Our questions"], [], [None, " Question", "ANSWER"], *([None, "Q", cell] for cell in cells), []]
    path = write_workbook(
        tmp_path / "a.xlsx", Notes=[["Ask Kim"]], Test=[["question", "answer"], ["Q", "T"]], All=table
    )
    assert [record for _, record in read_records(path)] == [{"question": "Q", "answer": cell} for cell in written]
    said = capsys.readouterr().err
    assert "reading the sheet All, and not Notes, Test" in said and "header is in row 3" in said
    assert answers(path, name="test") == ["T"]
    with pytest.raises(ConfigError, match="no sheet 'Dev'.*Notes, Test, All"):
        answers(path, name="Dev")


def test_a_few_examples_of_a_hub_dataset_are_streamed(monkeypatch):
    import datasets

    served = []

    def load_dataset(path, name, *, split, revision, streaming=False):
        assert streaming
        for number in range(1000):
            served.append(number)
            yield {"question": "Q", "answer": number}

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    assert answers("owner/sums", max_examples=2) == ["0", "1"] and served == [0, 1]


def test_a_runs_results_in_the_datas_folder_are_not_data(tmp_path, capsys):
    folder_of(tmp_path, "a.jsonl", "out/metrics.jsonl", "out/predictions.jsonl")
    (tmp_path / "out/recipe.yaml").touch()
    assert len(answers(tmp_path)) == 1 and "Not read (a run's results): out." in capsys.readouterr().err


def test_a_long_number_in_a_workbook_keeps_its_digits(tmp_path):
    book = openpyxl.Workbook()
    for row in (["input", "output"], ["id", 1234567890123456], ["sum", 0.1 + 0.2]):
        book.active.append(row)
    book.save(tmp_path / "ids.xlsx")
    assert answers("ids.xlsx") == ["1234567890123456", "0.3"]


def test_a_request_to_train_on_a_question_is_named(tmp_path, capsys):
    turns = [{"role": "user", "content": "Q", "train": True}, {"role": "assistant", "content": "A", "weight": 1}]
    write_jsonl(tmp_path / "chat.jsonl", {"messages": turns})
    assert answers("chat.jsonl") == ["A"]
    assert "Not using these keys of messages: train." in capsys.readouterr().err


def test_a_cell_that_is_empty_inside_a_template_is_counted(tmp_path, capsys):
    write_workbook(tmp_path / "a.xlsx", All=[["question", "price"], ["Q", 3], ["Q", "#N/A"]])
    assert answers("a.xlsx", template=Template(output="It is {price}.")) == ["It is 3.", "It is ."]
    assert "In 1 record(s), template.output finds price empty" in capsys.readouterr().err
