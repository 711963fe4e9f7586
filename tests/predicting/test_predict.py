"""The loop: predict, correct, and train again."""

import csv
import json
from types import SimpleNamespace

import datasets
import openpyxl
import pandas
import pytest
from huggingface_hub import ModelCard

import lowprec
from lowprec.data import DatasetConfig
from lowprec.data.corrections import with_corrections
from lowprec.data.load import load_examples
from lowprec.decoding.encoder import EncoderModel
from lowprec.models import open_model
from lowprec.predicting.frames import predict_table
from lowprec.readers.files import read_records
from lowprec.steps import predict as step
from lowprec.training_info.info import TrainingInfo

TEXTS = {"card": "where is my card", "euro": "can i pay in euros"}
NEW = ["prediction", "confidence", "runner_up", "needs_review", "confirmed", "original_prediction"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("predict")
    rows = [f"{text} {number},{label}" for label, text in TEXTS.items() for number in range(8)]
    (root / "train.csv").write_text("\n".join(["Ticket,Category", *rows]))
    lowprec.testing.tiny_encoder(root / "base")
    (root / "base" / "README.md").write_text("---\nlicense: mit\nbase_model: owner/base\n---\n")
    settings = {
        "model": root / "base",
        "dataset.source": root / "train.csv",
        "max_steps": 2,
        "output_dir": root / "run",
    }
    lowprec.run("finetune", "task", settings)
    lowprec.run("quantize", None, {"model": root / "run", "output_dir": root / "gguf"})
    return root


def predict(model, source, folder, **more):
    report = lowprec.run("predict", None, {"model": model, "dataset.source": source, "output_dir": folder} | more)
    return report, [record for _, record in read_records(report["file"])]


def test_each_row_gets_the_models_answer_and_a_blank_one_none(root, tmp_path):
    (tmp_path / "new.csv").write_text("Export\n\nID;Day;TICKET\n007;1/2;=where is my card\n008;1/3;\n")
    report, rows = predict(root / "gguf", tmp_path / "new.csv", tmp_path / "out")
    answer = lowprec.load(root / "gguf").chat("=where is my card")
    assert [list(row) for row in rows] == [["id", "day", "ticket", *NEW]] * 2
    assert (rows[0]["id"], rows[0]["ticket"], rows[0]["prediction"]) == ("007", "=where is my card", answer)
    assert float(rows[0]["confidence"]) == pytest.approx(answer.confidence, abs=1e-4)
    assert (rows[1]["prediction"], rows[1]["needs_review"], report["unanswered"]) == ("", "TRUE", 1)


def test_a_table_with_no_clear_text_is_refused_before_any_work(root, tmp_path):
    (tmp_path / "new.csv").write_text("who,what\nAnn,my card is gone\n")
    with pytest.raises(lowprec.ConfigError, match="column_map.input=what"):
        predict(root / "gguf", tmp_path / "new.csv", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert predict(root / "gguf", tmp_path / "new.csv", tmp_path / "out", **{"dataset.column_map.input": "What"})[1]


def test_a_resumed_run_writes_the_same_file_and_answers_no_row_twice(root, tmp_path, monkeypatch):
    (source := tmp_path / "new.txt").write_text("".join(f"my card {number}\n" for number in range(10)))
    whole, _ = predict(root / "gguf", source, tmp_path / "whole")
    asked, classify = [], EncoderModel.classify

    def counted(model, texts, *more, **keys):
        if len(asked) == 4 and "resume" not in asked:
            asked.append("resume")
            raise KeyboardInterrupt
        asked.extend(texts)
        return classify(model, texts, *more, **keys)

    monkeypatch.setattr(step, "CHUNK", 4)
    monkeypatch.setattr(EncoderModel, "classify", counted)
    with pytest.raises(KeyboardInterrupt):
        predict(root / "gguf", source, tmp_path / "out")
    with (tmp_path / "out" / ".answers.jsonl").open("a") as journal:
        journal.write('[[", line 5", {"predic')
    with pytest.raises(lowprec.ConfigError, match="target_precision is not what it was"):
        predict(root / "gguf", source, tmp_path / "out", resume_from_checkpoint=True, target_precision=0.5)
    predict(root / "gguf", source, tmp_path / "out", resume_from_checkpoint=True)
    assert (tmp_path / "out" / "predictions.csv").read_bytes() == (tmp_path / "whole" / "predictions.csv").read_bytes()
    assert len(asked) == whole["rows"] + 1


def test_only_corrected_and_confirmed_rows_are_learned(root, tmp_path, capsys):
    book = openpyxl.Workbook()
    for row in (["Tickets"], ["ticket"], *([f"new text {number}"] for number in range(4))):
        book.active.append(row)
    book.save(tmp_path / "new.xlsx")
    report, rows = predict(root / "run", tmp_path / "new.xlsx", tmp_path / "out")
    book = openpyxl.load_workbook(report["file"])
    book.active["B3"], book.active["F4"], book.active["F5"] = "fraud", "x", "no"
    book.save(report["file"])
    read = [record for _, record in with_corrections(read_records(report["file"]), DatasetConfig())]
    assert [record["label"] for record in read] == ["fraud", rows[1]["prediction"], "", ""]
    assert "The guesses in the other 2 are not taken" in capsys.readouterr().err


def test_an_embedder_gives_first_guesses_from_the_labels_names(root, tmp_path):
    (tmp_path / "new.csv").write_text("text\neuros\ncard\n")
    _, rows = predict(root / "base", tmp_path / "new.csv", tmp_path / "out", choices=["card", "euros"])
    assert [[row[name] for name in NEW[:4]] for row in rows] == [
        ["euros", "", "card", "TRUE"],
        ["card", "", "euros", "TRUE"],
    ]
    with pytest.raises(lowprec.ConfigError, match="has no labels"):
        predict(root / "base", tmp_path / "new.csv", tmp_path / "other")


def test_a_teacher_picks_among_the_choices_and_a_text_past_its_context_costs_one_row(tmp_path, capsys):
    with (tmp_path / "new.csv").open("w") as file:
        csv.writer(file).writerows([["question"], ["hi"], ["ab " * 5000], ["yo"]])
    model = lowprec.testing.tiny_model(tmp_path / "model")
    _, rows = predict(model, tmp_path / "new.csv", tmp_path / "out", choices=["a", "b"])
    assert [row["prediction"] in ("a", "b") for row in rows] == [True, False, True]
    assert "line 3 gets no prediction" in capsys.readouterr().err


class Written(str):
    cut_short = False


def test_json_answers_become_columns_whose_cells_can_be_corrected():
    answers = ['{"city": "Oslo", "People": 2, "text": "t"}', '{"city": "Rome", "zip": "007"}', "not JSON"]
    model = SimpleNamespace(labels=None, batch=lambda prompts, *_: [Written(answers[int(each)]) for each in prompts])
    rows = predict_table(model, TrainingInfo(), ["0", "1", "2"], {})
    assert list(rows[0])[3:-2] == ["city", "People", "predicted_text", "zip"]
    assert [row["city"] for row in rows] == ["Oslo", "Rome", None]
    rows[0] |= {"People": "3", "predicted_text": ""}
    rows[1] |= {"zip": "008", "People": "4"}
    records = (("", lowprec.readers.json_files.as_record(row, "")) for row in rows)
    outputs = [record["output"] for _, record in with_corrections(records, DatasetConfig())]
    assert list(map(json.loads, outputs[:2])) == [
        {"city": "Oslo", "People": 3},
        {"city": "Rome", "zip": "008", "People": 4},
    ]
    assert outputs[2] == ""


def test_a_table_in_memory_comes_back_as_its_own_type(root):
    model, texts = lowprec.load(root / "gguf"), [*TEXTS.values(), None]
    expected = [*model.batch(texts[:2]), None]
    frame = pandas.DataFrame({"Ticket": texts, "n": [1, 2, 3]}, index=[7, 8, 9])
    predicted = model.predict(frame)
    assert predicted[["Ticket", "n"]].equals(frame) and list(predicted)[2:] == NEW and list(frame) == ["Ticket", "n"]
    assert predicted.prediction.tolist()[:2] == expected[:2] and predicted.needs_review.dtype == bool
    assert list(model.predict(datasets.Dataset.from_dict({"text": texts}))["prediction"]) == expected
    assert [row["prediction"] for row in model.predict(texts)] == expected


@pytest.mark.parametrize("result", ["run", "gguf"])
def test_a_result_has_a_model_card_with_its_base_and_no_path(root, result):
    card = ModelCard.load(root / result / "README.md")
    assert (card.data.license, card.data.base_model) == ("mit", "owner/base")
    assert "`card`, `euro`" in card.text and "| exact_match |" in card.text and str(root) not in card.content


def reviewed(tmp_path, *rows):
    with (tmp_path / "reviewed.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return [record for _, record in with_corrections(read_records(tmp_path / "reviewed.csv"), DatasetConfig())]


def test_columns_may_be_added_and_moved_and_several_labels_typed_plainly(tmp_path, capsys):
    header = [
        "original_prediction",
        "prediction",
        "label",
        "text",
        "confidence",
        "needs_review",
        "comment",
        "confirmed",
    ]
    rows = [["a", "a", "", "t", 1, 1, "ask Bob", ""], ["a", "a", "b", "t", 1, 1, "", ""], ['["a"]', "b; aa", *[""] * 6]]
    assert [row["label"] for row in reviewed(tmp_path, header, *rows)] == ["", "b", '["b", "aa"]']
    assert "check their spelling: ['aa', 'b']" in capsys.readouterr().err


@pytest.mark.parametrize(("cells", "message"), [(["2", "wrong"], "confirmed is 'wrong'"), (["2,5", ""], "as JSON")])
def test_an_unclear_correction_is_refused_by_its_row(tmp_path, cells, message):
    header = ["text", "prediction", "original_prediction", "n", "confirmed"]
    with pytest.raises(lowprec.ConfigError, match=f"line 2.*{message}"):
        reviewed(tmp_path, header, ["t", '{"n": 2}', '{"n": 2}', *cells])


def test_an_answer_and_its_field_may_both_be_corrected(tmp_path):
    header = ["text", "prediction", "original_prediction", "a", "b"]
    [row] = reviewed(tmp_path, header, ["t", '{"a": 5, "b": 2}', '{"a": 1, "b": 2}', 1, 3])
    assert json.loads(row["output"]) == {"a": 5, "b": 3}


def test_a_correction_outlives_later_predictions_and_replaces_the_old_row(root, tmp_path):
    source = tmp_path / "first.csv"
    source.write_text("ticket,prediction,confidence,confirmed,original_prediction\nWhere is my card 0,euro,1,,card\n")
    for name in "ab":
        source = predict(root / "gguf", source, tmp_path / name)[0]["file"]
    examples = load_examples(
        DatasetConfig(json.dumps([str(root / "train.csv"), source])), open_model(root / "base").tokenizer, form="labels"
    )
    assert [row.labels for row in examples.rows].count(("euro",)) == 9 and len(examples) == 16
