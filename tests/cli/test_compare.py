import json
import math

import pandas
import pytest

import lowprec
from lowprec.cli import main
from lowprec.cli.multirun import _choices


def run_folder(path, rate, rights, trained_on=()):
    path.mkdir()
    (path / "recipe.yaml").write_text(f"seed: 0\noptimizer:\n  lr: {rate}\n")
    (path / "report.json").write_text(json.dumps({"scores": {"exact_match": sum(rights) / len(rights)}}))
    lines = [
        {"prompt": f"q{n}\x1b[2J", "expected": "a", "completion": "a" if right else "b", "exact_match": right}
        | ({"trained_on": True} if n in trained_on else {})
        for n, right in enumerate(rights)
    ]
    (path / "predictions.jsonl").write_text("".join(json.dumps(line) + "\n" for line in reversed(lines)))
    return str(path)


def test_two_runs_get_an_exact_paired_test_on_what_neither_was_trained_on(tmp_path, capsys):
    first = run_folder(tmp_path / "a", 1, [1] + [0] * 10 + [1] * 9)
    second = run_folder(tmp_path / "b", 2, [0] + [1] * 19, trained_on=[1])
    assert main(["compare", first, second]) == 0
    printed = capsys.readouterr().out
    assert printed.split()[:3] == ["run", "optimizer.lr", "exact_match"]
    p = 2 * (math.comb(10, 0) + math.comb(10, 1)) / 2**10
    assert f"{second} is better (p = {p:.2g} by McNemar" in printed and "on 19 shared examples" in printed
    assert f"Better in {first}: 1\n" in printed and "q0" in printed and "\x1b" not in printed


def test_a_small_difference_is_called_chance_and_a_wrong_folder_is_named(tmp_path, capsys):
    runs = [run_folder(tmp_path / "a", 1, [0, 0, 1]), run_folder(tmp_path / "b", 1, [1, 1, 1])]
    assert main(["compare", *runs]) == 0 and "could be chance (p = 0.5" in capsys.readouterr().out
    assert main(["compare", runs[0], str(tmp_path)]) == 2 and "no readable report.json" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1,2", ["1", "2"]),
        ("[a,b],[c]", ["[a,b]", "[c]"]),
        ("'Hi, you'", ["Hi, you"]),
        ("it's,x", ["it's", "x"]),
        ("", [""]),
    ],
)
def test_only_a_bare_comma_divides_values(text, values):
    assert _choices(f"k={text}") == [f"k={value}" for value in values]


def test_multirun_checks_all_and_then_runs_each_combination(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["run", "--multirun", "finetune", f"model={lowprec.testing.tiny_model(tmp_path / 'm')}", "max_steps=1"]
    assert main([*command, "batch_size=1,0"]) == 2 and not (tmp_path / "runs").exists()
    assert main([*command, "dataset.max_examples=2", "batch_size=1,2"]) == 0
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[-3:]]
    assert rows == [["run", "batch_size"], ["runs/multirun-1/0", "1"], ["runs/multirun-1/1", "2"]]


def test_a_frame_a_dataset_and_dicts_train_as_their_file_does(tmp_path):
    import datasets

    rows = [{"input": f"q{n}", "output": f"a{n}"} for n in range(4)]
    pandas.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    settings = {"model": lowprec.testing.tiny_model(tmp_path / "m"), "output_dir": tmp_path / "out"}
    sources = [tmp_path / "a.csv", rows, pandas.DataFrame(rows), datasets.Dataset.from_list(rows)]
    losses = {
        lowprec.run("evaluate", None, settings | {"dataset.source": each, "overwrite": True})["loss"]
        for each in sources
    }
    assert len(losses) == 1
