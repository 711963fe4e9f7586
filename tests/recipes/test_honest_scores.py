"""A score is of the data and the settings that the user means, or says that it is not."""

import json

import pytest

import lowprec
from lowprec import ConfigError
from lowprec.decoding.decoder import Decoder
from lowprec.testing import tiny_model


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("scores")
    rows = [f"{n},message {n},{n % 2}" for n in range(20)]
    (root / "train.csv").write_text("\n".join(["id,text,label", *rows]))
    settings = {"model": tiny_model(root / "base"), "dataset.source": root / "train.csv", "output_dir": root / "run"}
    lowprec.run("finetune", "task", settings | {"max_steps": 1, "val_fraction": 0.2, "generation.choices": "labels"})
    return root


def lines(folder):
    return [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]


def evaluate(root, tmp_path, *settings):
    return lowprec.run("evaluate", None, [f"model={root / 'run'}", f"output_dir={tmp_path / 'out'}", *settings])


def test_with_no_dataset_the_held_out_rows_are_scored(root, tmp_path):
    assert evaluate(root, tmp_path)["scored_examples"] == 4


def test_one_key_of_generation_leaves_the_others_as_trained(root, tmp_path):
    assert evaluate(root, tmp_path, "generation.max_new_tokens=9")["invalid_labels"] == 0


def test_a_key_that_cannot_go_with_the_remembered_choices_replaces_them(root, tmp_path):
    assert evaluate(root, tmp_path, "generation.min_new_tokens=9")["invalid_labels"] == 4


def test_repeats_of_training_questions_are_scored_apart(root, tmp_path, capsys):
    rows = [f"MESSAGE  {n},{n % 2}" for n in range(26)]
    (tmp_path / "test.csv").write_text("\n".join(["text,label", *rows]))
    report = evaluate(root, tmp_path, f"dataset.source={tmp_path / 'test.csv'}")
    assert (report["scored_examples"], report["repeated_examples"]) == (10, 16)
    new = [row["exact_match"] for row in lines(tmp_path / "out") if "trained_on" not in row]
    assert report["scores"]["exact_match"] == sum(new) / 10 and report["baselines"]["majority"] == 0.5
    assert "on 16 that the model was trained on" in capsys.readouterr().out
    assert "majority label" in (tmp_path / "out/report.html").read_text()


def finetune(model, data, folder, **more):
    return lowprec.run("finetune", "task", {"model": model, "dataset.source": data, "output_dir": folder} | more)


def test_dataset_val_is_scored_on_its_new_questions_in_the_trained_spellings(root, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"q{n},{['Yes', 'No'][n % 2]}\n" for n in range(8)))
    (tmp_path / "b.csv").write_text("text,label\nq0,yes\nq8,YES\nq9, no\n")
    more = {"dataset_val.source": tmp_path / "b.csv", "max_steps": 1}
    report = finetune(root / "base", tmp_path / "a.csv", tmp_path / "run", **more)
    assert (report["scored_examples"], report["repeated_examples"]) == (2, 1)
    assert [row["expected"] for row in lines(tmp_path / "run")] == ["Yes", "Yes", "No"]


def test_what_any_ancestor_learned_is_never_held_out(root, tmp_path):
    (tmp_path / "other.csv").write_text("text,label\n" + "".join(f"other {n},{n % 2}\n" for n in range(10)))
    finetune(root / "run", tmp_path / "other.csv", tmp_path / "v2", max_steps=1)
    finetune(tmp_path / "v2", root / "train.csv", tmp_path / "v3", max_steps=1, seed=5, val_fraction=0.5)
    assert {row["prompt"] for row in lines(tmp_path / "v3")} <= {row["prompt"] for row in lines(root / "run")}


def test_a_model_that_learned_every_row_leaves_none_to_hold_out(root, tmp_path):
    none = {"val_fraction": 0, "metric": None, "keep_best": False, "patience": None, "max_steps": 1}
    finetune(root / "base", root / "train.csv", tmp_path / "v1", **none)
    with pytest.raises(ConfigError, match="learned all 20 questions.*dataset_val.source"):
        finetune(tmp_path / "v1", root / "train.csv", tmp_path / "v2")


def test_corrections_are_learned_though_the_held_out_rows_cannot_show_it(root, tmp_path):
    def write(label_of_b):
        labels = {"aaa": "x", "ccc": "y"}
        rows = [f"{n} {word},{label}" for n in range(10) for word, label in labels.items()]
        (tmp_path / "data.csv").write_text("\n".join(["text,label", *rows, f"bbb,{label_of_b}", f"BBB,{label_of_b}"]))

    (tmp_path / "val.csv").write_text("text,label\n11 aaa,x\n11 ccc,y\n")
    more = {"optimizer.lr": 5e-3, "epochs": 12, "patience": None, "dataset_val.source": tmp_path / "val.csv"}
    write("x")
    finetune(root / "base", tmp_path / "data.csv", tmp_path / "v1", **more, keep_best=False)
    write("y")
    report = finetune(tmp_path / "v1", tmp_path / "data.csv", tmp_path / "v2", **more)
    assert report["corrections_score"] == 1
    assert [lowprec.load(tmp_path / name, device="cpu").chat("bbb") for name in ("v1", "v2")] == ["x", "y"]


def test_the_last_line_says_that_training_did_not_help(root, tmp_path, capsys):
    finetune(root / "run", root / "train.csv", tmp_path / "v2", **{"optimizer.lr": 0, "max_steps": 1})
    assert capsys.readouterr().out.splitlines()[-1].startswith("Training did not help")


@pytest.mark.parametrize("failure", [KeyboardInterrupt, lowprec.RunError])
def test_answers_outlive_an_interrupt_and_a_failing_metric(failure, root, tmp_path, monkeypatch):
    answers = Decoder.answers_as_finished

    def interrupted(*arguments):
        yield from (each for each in answers(*arguments) if each[0] != 3)  # that one is still being written
        raise KeyboardInterrupt

    if failure is KeyboardInterrupt:
        monkeypatch.setattr(Decoder, "answers_as_finished", interrupted)
    (tmp_path / "m.py").write_text("def f(completion, record):\n    return 1 / (19 - int(record['id']))\n")
    with pytest.raises(failure):
        evaluate(root, tmp_path, f"dataset.source={root / 'train.csv'}", f"metric={tmp_path / 'm.py'}:f")
    assert len(lines(tmp_path / "out")) == (19 if failure is KeyboardInterrupt else 20)


def test_calls_are_not_scored_where_none_is_expected(root, tmp_path):
    with pytest.raises(ConfigError, match="finds no call"):
        evaluate(root, tmp_path, "metric=tool_call", f"dataset.source={root / 'train.csv'}")


def test_the_interval_of_the_best_of_several_validations_is_wider(root, tmp_path):
    chosen = finetune(root / "base", root / "train.csv", tmp_path / "run", epochs=3, patience=None)
    alone = lowprec.run("evaluate", None, {"model": tmp_path / "run", "output_dir": tmp_path / "out"})
    assert chosen["scores"] == alone["scores"]
    (low, high), (own_low, own_high) = (report["intervals"]["exact_match"] for report in (chosen, alone))
    assert high - low > own_high - own_low


def test_a_metric_that_fails_late_costs_no_training(root, tmp_path):
    code = "calls = []\ndef f(completion, record):\n    calls.append(1)\n    return 1 / (3 - len(calls))\n"
    (tmp_path / "m.py").write_text(code)
    with pytest.raises(lowprec.RunError, match="ZeroDivisionError"):
        finetune(root / "base", root / "train.csv", tmp_path / "run", metric=f"{tmp_path / 'm.py'}:f", max_steps=2)
    assert (tmp_path / "run/checkpoints/step-000002").is_dir()
