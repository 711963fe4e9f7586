"""A table comes back as it was, with more columns."""

import csv
import datetime
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lowprec.readers.columns import KNOWN
from lowprec.readers.files import read_records
from lowprec.writers.added import Added
from lowprec.writers.files import write_extended

TYPES = {"prediction": str, "confidence": float, "needs_review": bool}


def extended(source, answer="=SUM(A1)"):
    cells = {"prediction": answer, "confidence": 0.5, "needs_review": True}
    added = Added(TYPES, lambda: ((where, cells) for where, _ in read_records(source)))
    return write_extended(source.with_name("out"), source, KNOWN, None, added)


def records(path):
    return [record for _, record in read_records(path)]


@given(st.lists(st.text("'=+-@1a ;\"\n,", max_size=5), min_size=1, max_size=6), st.sampled_from(",;\t"))
def test_no_cell_of_a_csv_is_a_formula_and_each_reads_back_unchanged(tmp_path, texts, delimiter):
    source = tmp_path / "in.csv"
    with source.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([["id", "text"], *(["007", text] for text in texts)])
    written = extended(source)
    new = {"prediction": "=SUM(A1)", "confidence": "0.5", "needs_review": "TRUE"}
    assert records(written) == [record | new for record in records(source)]
    with written.open(newline="") as file:
        for cell in (cell.strip() for row in csv.reader(file, delimiter=delimiter) for cell in row):
            assert not cell.startswith(("=", "@")) and (not cell.startswith(("+", "-")) or not cell.strip("+-1,"))


def test_a_csv_keeps_its_mark_its_nameless_column_and_a_column_of_our_name(tmp_path):
    source = tmp_path / "in.csv"
    source.write_text("\ufeffExport\n;Text;Prediction\n0;a;x\n;Text;Prediction\n1;;-5\n")
    assert extended(source, "b").read_text().splitlines() == [
        "\ufeff;Text;input_Prediction;prediction;confidence;needs_review",
        "0;a;x;b;0.5;TRUE",
        "1;;-5;b;0.5;TRUE",
    ]


def test_a_workbook_keeps_its_title_dates_formats_and_other_sheets(tmp_path):
    book, day = openpyxl.Workbook(), datetime.datetime(2024, 2, 1)
    for row in (["Tickets"], [], ["ID", "zip", "day", "Text"], ["12345678901234567890", 501, day, "=1+1"]):
        book.active.append(row)
    book.active.merge_cells("A1:G1")
    book.active["B4"].number_format, book.active["D4"].data_type = "00000", "s"
    book.create_sheet("Notes")["A1"] = "kept"
    book.save(source := tmp_path / "in.xlsx")
    written = extended(source, "=A1\x07_x0041_")
    assert records(written)[0] == records(source)[0] | dict(zip(TYPES, ["=A1\x07_x0041_", "0.5", "TRUE"], strict=True))
    book = openpyxl.load_workbook(written)
    assert [cell.value for cell in book.active[4][:4]] == ["12345678901234567890", 501, day, "=1+1"]
    assert [cell.data_type for cell in book.active[4]] == [*"sndssnb"]
    assert (book.active["A1"].value, book["Notes"]["A1"].value) == ("Tickets", "kept")


@pytest.mark.parametrize("name", ["in.jsonl", "in.json"])
def test_json_keeps_its_values_and_the_spelling_of_its_keys(tmp_path, name):
    row = {"ID": 2**70, "Text": "é", "tags": [1, None]}
    (tmp_path / name).write_text(json.dumps(row if name.endswith("l") else [row]))
    written = json.loads(extended(tmp_path / name).read_text())
    assert (written if name.endswith("l") else written[0]) == row | dict(
        zip(TYPES, ["=SUM(A1)", 0.5, True], strict=True)
    )


def test_parquet_keeps_its_types(tmp_path):
    table = pyarrow.table(
        {"id": pyarrow.array([1], pyarrow.uint8()), "day": [datetime.date(2024, 2, 1)], "text": ["a"]}
    )
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet")
    written = pyarrow.parquet.read_table(extended(tmp_path / "in.parquet"))
    assert written.select(table.column_names) == table and written["needs_review"].to_pylist() == [True]
