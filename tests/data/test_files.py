import csv
import gzip
import io
import json
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lowprec.errors import ConfigError
from lowprec.readers import json_files
from lowprec.readers.files import is_hub_name, read_records
from lowprec.readers.sources import list_files
from lowprec.readers.text import MAX_RECORD

ROWS = [
    {"question": 'Say "hi", please; now', "answer": "café\nline\u2028two"},
    {"question": "null", "answer": "NA"},
    {"question": "007", "answer": "1.50"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("question", "answer"), rows=ROWS, pad=()) -> str:
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows(
        [*cells, *pad] for cells in (header, *(row.values() for row in rows))
    )
    return out.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name: str, content: str | bytes) -> list[dict]:
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [record for _, record in read_records(tmp_path / name)]

    return read


SAME = {
    "clean.jsonl": LINES,
    "blank-lines.jsonl": "\n \n" + LINES.replace("\n", "\n\n"),
    "upper.JSONL": LINES.replace('"question"', '" Question"'),
    "lines.json": LINES,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "clean.csv": table(),
    "clean.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "semicolons.csv": table(";"),
    "hint.csv": "sep=;\n" + table(";"),
    "empty-rows.csv": "\n,\n" + table() + ",\n\n",
    "title.csv": "Questions, and answers;\nExported;today\n;\n" + table(";"),
    "titled-text.csv": "Text\n" + table(),
    "padded.csv": table(header=(" QUESTION ", "Answer\u00a0")),
    "empty-columns.csv": table(pad=("", "")),
    "joined.csv": table(rows=ROWS[:1]) + table(rows=ROWS[1:]),
}


@pytest.mark.parametrize("name", SAME)
def test_untidy_files_give_the_clean_records(read, name):
    assert read(name, SAME[name]) == ROWS
    assert read(name, "\ufeff" + SAME[name].replace("\n", "\r\n")) == ROWS
    assert read(f"{name}.gz", gzip.compress(SAME[name].encode())) == ROWS


def test_parquet(tmp_path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert [record for _, record in read_records(tmp_path / "a.parquet")] == ROWS


def test_a_data_row_is_not_taken_for_the_header(read):
    assert read("a.csv", "kind,body\ntext,hello\n") == [{"kind": "text", "body": "hello"}]


CELLS = st.text(' ,;\t|"\nab\u2028', min_size=1).filter(str.strip)


@settings(derandomize=True, max_examples=100, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.fixed_dictionaries({"question": CELLS, "answer": CELLS}), max_size=5), st.sampled_from(",;\t"))
def test_any_cells_survive_any_delimiter(read, rows, delimiter):
    rows = [{"question": row["question"], "answer": row["answer"]} for row in rows]
    assert read("a.csv", table(delimiter, rows=rows)) == rows


def test_an_array_is_read_across_many_refills(read, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_RECORD", 120)
    assert read("a.json", json.dumps(ROWS * 50, indent=3).replace("},", "}," + " " * 300)) == ROWS * 50


def test_an_array_holds_what_python_writes_and_people_type(read):
    (record,) = read("a.json", '[{"empty": NaN, "big": 123456789012345678901234567890, "half": "\\ud83d"},]')
    assert math.isnan(record.pop("empty")) and record == {"big": 123456789012345678901234567890, "half": "\ud83d"}


BROKEN = {
    "a.jsonl": (LINES + '\n{"question": "a",\n', r"a.jsonl, line 5: invalid JSON"),
    "b.jsonl": (LINES + "12\n", "line 4: expected an object"),
    "c.jsonl": ('{"a": 1, "A ": 2}', "two columns are named 'a'"),
    "d.jsonl": ('{"a": 1, "a": 2}', "same key twice"),
    "e.jsonl": ('{"a": ' + "[" * 100_000, "nested too deeply"),
    "f.jsonl": ('{"a": "' + "x" * MAX_RECORD, "line 1.*4,000,000 characters"),
    "g.jsonl": (LINES.encode("utf-16"), "not UTF-8"),
    "h.jsonl.gz": (gzip.compress(LINES.encode())[:-9], "Cannot read"),
    "a.json": ('[\n{"a": 1},\n{"a": }\n]', "line 3: invalid JSON"),
    "b.json": ('[\n{"a": 1}\n', "cut short"),
    "c.json": ('[{"a": "' + "x" * 3 * MAX_RECORD + '"}]', "4,000,000 characters"),
    "a.csv": ("question,answer\ncafé,b".encode("cp1252"), "not UTF-8.*CSV UTF-8"),
    "b.csv": ("question,answer\na,b\nc,d,e\n", "line 3 has 3 cell"),
    "c.csv": ('question,answer\na,"b\nc,d\n', "line 2: a quoted cell"),
    "d.csv": ("question,answer\na,b\nTotal: 1\n", "line 3 has 1 cell"),
    "a.txt": ("text".encode("utf-16-le"), "NUL"),
    "a.parquet": ("not parquet", "as Parquet"),
    "a.xlsx": ("PK", "as a workbook"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_names_the_cause(read, name):
    with pytest.raises(ConfigError, match=BROKEN[name][1]):
        read(name, BROKEN[name][0])


def test_folders_globs_and_splits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("d/train-1.csv", "d/train-0.jsonl", "d/test.jsonl", "d/README.md", "d/._train.csv", "e/[1].csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def names(*arguments):
        return [path.name for path in list_files(*arguments).files]

    assert names("d") == ["train-0.jsonl", "train-1.csv"]
    assert names("d", "test") == ["test.jsonl"]
    assert names("d/*") == ["test.jsonl", "train-0.jsonl", "train-1.csv"]
    assert names("e") == names("e/[1].csv") == ["[1].csv"]
    with pytest.raises(ConfigError, match="split=dev"):
        names("d", "dev")
    assert [is_hub_name(name) for name in ("owner/name", "d/typo", "owner/a.csv", "name")] == [True, *[False] * 3]
