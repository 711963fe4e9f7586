"""A score is of the data and the settings that the user means, or says that it is not."""

import pytest

import lowprec
from lowprec import ConfigError
from lowprec.testing import tiny_model


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("scores")
    rows = [f"{n},message {n},{n % 2}" for n in range(20)]
    (root / "train.csv").write_text("\n".join(["id,text,label", *rows]))
    settings = {"model": tiny_model(root / "base"), "dataset.source": root / "train.csv", "output_dir": root / "run"}
    lowprec.run("finetune", "task", settings | {"max_steps": 1, "val_fraction": 0.2, "generation.choices": "labels"})
    return root


def evaluate(root, tmp_path, *settings):
    return lowprec.run("evaluate", None, [f"model={root / 'run'}", f"output_dir={tmp_path / 'out'}", *settings])


def test_with_no_dataset_the_held_out_rows_are_scored(root, tmp_path):
    assert evaluate(root, tmp_path)["scored_examples"] == 4


def test_one_key_of_generation_leaves_the_others_as_trained(root, tmp_path):
    assert evaluate(root, tmp_path, "generation.max_new_tokens=9")["invalid_labels"] == 0


def test_a_key_that_cannot_go_with_the_remembered_choices_replaces_them(root, tmp_path):
    assert evaluate(root, tmp_path, "generation.min_new_tokens=9")["invalid_labels"] == 4


def test_a_copy_of_the_training_file_is_named(root, tmp_path, capsys):
    (tmp_path / "test.csv").write_bytes((root / "train.csv").read_bytes())
    evaluate(root, tmp_path, f"dataset.source={tmp_path / 'test.csv'}")
    assert "was trained on test.csv" in capsys.readouterr().err


def test_held_out_repeats_are_counted(root, tmp_path, capsys):
    (tmp_path / "data.csv").write_text("sentence,label\n" + "good,1\nbad,0\n" * 10)
    settings = {"model": root / "base", "dataset.source": tmp_path / "data.csv", "output_dir": tmp_path / "run"}
    lowprec.run("finetune", "task", settings | {"max_steps": 1})
    assert "2 held-out example(s) are in the training data too" in capsys.readouterr().err


def test_calls_are_not_scored_where_none_is_expected(root, tmp_path):
    with pytest.raises(ConfigError, match="finds no call"):
        evaluate(root, tmp_path, "metric=tool_call", f"dataset.source={root / 'train.csv'}")
