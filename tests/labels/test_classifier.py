"""An encoder that learns labels, from the table to the quantized file."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.special import softmax
from transformers import PreTrainedTokenizerFast

import lowprec
from lowprec import ConfigError
from lowprec.cli import main
from lowprec.testing import tiny_model
from lowprec.training import loop
from tests.encoders import tiny
from tests.encoders.test_files import tiny_tokenizer
from tests.labels.conftest import FILLERS, TOPICS, run_task, tickets, write

NEW = tickets(FILLERS[12:16])
TEXTS, LABELS = [row["text"] for row in NEW], [row["label"] for row in NEW]


def labels_of(model, texts=TEXTS):
    return [answer.text for answer in lowprec.load(model).classify(texts)]


def stock_logits(folder, texts):
    library = pytest.importorskip("sentence_transformers")
    return library.SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": torch.float32}).encode(texts)


def assert_same_as_sentence_transformers(folder, texts=TEXTS):
    info = json.loads((folder / "lowprec_training.json").read_text())
    temperature = (info["calibration"] or {}).get("temperature", 1)
    ours = [list(answer.probabilities.values()) for answer in lowprec.load(folder).classify(texts)]
    assert np.allclose(ours, softmax(stock_logits(folder, texts) / temperature, 1), atol=0.02)


def test_it_learns_every_row_and_is_scored_by_folds(classifier):
    folder, report = classifier
    assert labels_of(folder) == LABELS
    assert (report["folds"], report["scored_examples"], report["steps"]) == (3, 36, 15)
    assert "repeated_examples" not in report and report["scores"]["exact_match"] > 0.9
    assert report["baselines"] == {"majority": pytest.approx(1 / 3), "tfidf": 1}
    assert {label: each["count"] for label, each in report["by_label"].items()} == dict.fromkeys(TOPICS, 12)
    assert 0 < report["threshold"] < 1 and report["coverage"] > 0.9 and report["calibration_error"] < 0.1
    page = (folder / "report.html").read_text()
    assert "Precision against coverage" in page and "TF-IDF" in page and "3-fold" in page


def test_random_labels_get_no_better_a_score_than_chance(learn):
    generator = np.random.default_rng(0)
    rows = [
        {"text": "".join(generator.choice(list("abcdefghijklmnopqrstuvwxyz"), 6)), "label": "xy"[n % 2]}
        for n in range(60)
    ]
    folder, report = learn(rows, folds=2, epochs=40, batch_size=60, **{"optimizer.lr": 3e-3})
    memorized = np.mean(np.array(labels_of(folder, [row["text"] for row in rows])) == [row["label"] for row in rows])
    assert memorized > 0.75 and report["scores"]["exact_match"] < 0.62
    assert report["coverage"] < 0.2 and lowprec.load(folder).chat("abcdefgh").confidence < 0.8


def test_sentence_transformers_gives_the_same(classifier):
    folder, _ = classifier
    assert_same_as_sentence_transformers(folder)
    names = json.loads((folder / "config.json").read_text())["id2label"]
    assert [names[str(place)] for place in stock_logits(folder, TEXTS).argmax(1)] == LABELS


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["mpnet", "roberta", "xlm-roberta", "distilbert", "modernbert"])
def test_each_family_with_its_pooling_and_prompt(family, learn, tmp_path):
    library, base = pytest.importorskip("sentence_transformers"), tmp_path / "base"
    tiny.tiny_encoder(family).save_pretrained(base)
    PreTrainedTokenizerFast(
        tokenizer_object=tiny_tokenizer(family), pad_token="<pad>", sep_token="</s>"
    ).save_pretrained(base)
    stock = library.SentenceTransformer(str(base), prompts={"query": "the ask: "}, default_prompt_name="query")
    stock[1].include_prompt = False
    stock.save(str(base))
    assert np.allclose(lowprec.load(base).embed(TEXTS, "query"), stock.encode_query(TEXTS), atol=2e-3)
    folder, _ = learn(tickets(), model=base, max_steps=2, dtype="fp32", enable_activation_checkpointing=True)
    assert_same_as_sentence_transformers(folder)


def test_the_gguf_alone_gives_the_same_answers(classifier, tmp_path, capsys):
    folder, trained = classifier
    report = lowprec.run("quantize", None, {"model": folder, "output_dir": tmp_path / "q"})
    assert report["top1_agreement"] == 1 and report["cosine_similarity"] > 0.999
    file = shutil.copy(tmp_path / "q/model.gguf", tmp_path / "alone.gguf")
    assert not any(filler.encode() in file.read_bytes() for filler in FILLERS[:12])
    model = lowprec.load(file)
    answer, original = model.chat(TEXTS[1], choices="labels"), lowprec.load(folder).chat(TEXTS[1])
    assert answer == LABELS[1] and answer.confidence == pytest.approx(original.confidence, abs=0.02)
    assert list(answer.probabilities) == model.labels == sorted(TOPICS)
    assert model.classify(TEXTS)[1] == model.classify(TEXTS[1:2])[0]  # whatever the batch

    data = write(tmp_path / "new.csv", [*NEW, {"text": "what zzz zzz", "label": "Other"}, tickets()[0]])
    report = lowprec.run("evaluate", None, {"model": file, "dataset.source": data, "output_dir": tmp_path / "e"})
    assert report["scores"]["exact_match"] == pytest.approx(13 / 14) and report["threshold"] == trained["threshold"]
    settings = {"model": tmp_path / "q", "dataset.source": data, "output_dir": tmp_path / "e2", "reference": folder}
    report = lowprec.run("evaluate", None, settings | {"metric": "macro_f1"})
    assert report["repeated_examples"] == 1 and report["by_label"]["Other"]["recall"] == 0
    assert report["scores"] == report["reference_scores"] == {"macro_f1": pytest.approx((8 / 9 + 1 + 1 + 0) / 4)}

    capsys.readouterr()
    lowprec.run("generate", None, {"model": file, "prompts_file": data})
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [line["completion"] for line in lines[:12]] == LABELS and lines[0]["confidence"] > 0.5
    assert lowprec.run("generate", None, {"model": file, "prompt": TEXTS[2]})["completion"] == LABELS[2]
    with pytest.raises(ConfigError, match="can only be run"):
        run_task(file, data, tmp_path / "again")


def test_blank_long_and_unfamiliar_texts_need_review(classifier, capsys):
    model = lowprec.load(classifier[0])
    blank, missing, long, odd = model.classify([" ", None, "zzz " * 200, "!?!?!?!?!? ;;;;;;;;"])
    assert blank == missing and blank.text == "" and blank.needs_review
    assert long.is_truncated and long.needs_review and long.tokens == 128
    assert odd.is_unfamiliar and odd.needs_review
    assert model.embed(["zzz " * 200, ""]).shape == (2, 64) and "1 text(s) are longer" in capsys.readouterr().err
    assert model.tokenizer.encode(["[SEP]"])[0].ids.count(3) == 1  # it stays text


def test_suspects_begin_with_the_wrong_label_and_stay_text(learn):
    rows = [{"id": number} | row for number, row in enumerate(tickets())]
    rows[4] |= {"id": "=1+1", "label": "billing"}
    rows.append(rows[0] | {"id": "twin", "label": "login_trouble"})
    folder, _ = learn(rows, folds=3)
    suspects = list(csv.DictReader((folder / "suspects.csv").open(encoding="utf-8")))
    assert {row["id"] for row in suspects[:2]} == {"'=1+1", "twin"}
    assert {row["id"] for row in suspects if "same text" in row["reason"]} == {"0", "twin"}
    assert next(row["prediction"] for row in suspects if row["id"] == "'=1+1") == "delivery"
    assert "/suspects.csv" in (folder / ".gitignore").read_text()


@pytest.mark.sweep
@pytest.mark.parametrize("more", [{}, {"lora.rank": 2}, {"dtype": "fp16"}, {"val_fraction": 0.2, "keep_best": True}])
def test_a_resumed_run_is_the_same(more, learn, monkeypatch):
    rows = [*tickets(), *({"text": text, "label": ""} for text in TEXTS)]
    settings = {"folds": 2, "epochs": 2, "save_every_n_steps": 3} | more
    whole, report = learn(rows, "whole", **settings)
    step_of = loop.train_step

    def failing(model, updater, run, step):
        if step == 5:
            raise KeyboardInterrupt
        return step_of(model, updater, run, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "train_step", failing)
        learn(rows, "broken", **settings)
    resumed, again = learn(rows, "broken", resume_from_checkpoint=True, **settings)
    for name in ("model.safetensors", "3_Dense/model.safetensors", "lowprec_training.json", "predictions.jsonl"):
        assert (whole / name).read_bytes() == (resumed / name).read_bytes(), name
    assert report["threshold"] == again["threshold"]
    assert lowprec.load(next((whole / "checkpoints").iterdir())).labels == sorted(TOPICS)


def test_lora_changes_no_other_weight_and_its_adapter_is_the_classifier(learn, encoder):
    folder, _ = learn(tickets(), dtype="fp32", **{"lora.rank": 2, "lora.targets": ["query"]})
    before, after = load_file(encoder / "model.safetensors"), load_file(folder / "model.safetensors")
    assert {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])} == {"query"}
    merged, adapted = (lowprec.load(each).chat(TEXTS[0]) for each in (folder, folder / "adapter"))
    assert merged == adapted == LABELS[0] and merged.confidence == pytest.approx(adapted.confidence, abs=1e-3)


def test_a_further_fine_tune_keeps_its_labels(classifier, learn):
    rows = tickets(topics={"Billing": "zzz", "refund": "kkk"})
    folder, report = learn(rows, model=classifier[0], folds=2, **{"optimizer.lr": 1e-4})
    assert lowprec.load(folder).labels == sorted([*TOPICS, "refund"])
    assert labels_of(folder, [*TEXTS, "is kkk"]) == [*LABELS, "refund"]
    assert report["scored_examples"] == report["repeated_examples"] == 12


def test_a_label_with_one_row(learn):
    folder, report = learn([*tickets(), {"text": "kkk kkk", "label": "9"}], folds=2)
    assert labels_of(folder, ["kkk kkk"]) == ["9"] and report["by_label"]["9"]["count"] == 1


@pytest.mark.parametrize("form", ["list", "separator"])
def test_several_labels_a_row(form, learn, tmp_path):
    choices = [[], ["billing"], ["delivery"], ["billing", "delivery"]]
    rows = [
        {"text": " ".join([filler, *(TOPICS[label] for label in labels)]), "labels": labels}
        for filler in FILLERS[:10]
        for labels in choices
    ]
    if form == "list":
        folder, report = learn(rows, suffix="jsonl", folds=2, epochs=6)
        assert report["scores"]["micro_f1"] == report["micro_f1"] > 0.9 and report["baselines"]["majority"] == 0.5
        assert labels_of(folder, ["is qqq zzz", "with what"]) == ['["billing", "delivery"]', "[]"]
        assert (stock_logits(folder, ["is qqq", "is zzz"]) > 0).tolist() == [[False, True], [True, False]]
    else:
        rows = [row | {"labels": " ; ".join(row["labels"])} for row in rows if row["labels"]]
        folder, _ = learn(rows, epochs=6, **{"dataset.label_separator": ";"})
        assert labels_of(folder, ["with what zzz qqq"]) == ["billing;delivery"]
        settings = {"model": folder, "dataset.source": tmp_path / "run.csv", "output_dir": tmp_path / "e"}
        assert lowprec.run("evaluate", None, settings)["scores"] == {"micro_f1": 1, "exact_match": 1}


def test_pairs_keep_their_order(learn):
    rows = [{"premise": f"{filler} zzz", "hypothesis": filler, "label": "first"} for filler in FILLERS[:10]]
    rows += [{"premise": filler, "hypothesis": f"{filler} zzz", "label": "second"} for filler in FILLERS[:10]]
    folder, _ = learn(rows, epochs=10)
    model = lowprec.load(folder)
    answers = model.classify(["you this zzz", "you this"], ["you this", "you this zzz"])
    assert [answer.text for answer in answers] == ["first", "second"]
    assert model.classify([rows[-1]]) == model.classify([f"{FILLERS[9]}\n\n{FILLERS[9]} zzz"])
    theirs = softmax(stock_logits(folder, [("you this zzz", "you this")]), 1)
    assert np.allclose(theirs, list(answers[0].probabilities.values()), atol=0.02)
    with pytest.raises(ConfigError, match="takes a pair"):
        model.chat("you this")


def test_unlabelled_texts_come_from_blank_labels_and_their_own_file(learn, tmp_path, capsys):
    (tmp_path / "more.txt").write_text("\n".join([*TEXTS[:6], tickets()[0]["text"]]))
    rows = [*tickets(), *({"text": text, "label": ""} for text in TEXTS[3:])]
    folder, report = learn(rows, "with", **{"unlabelled.source": tmp_path / "more.txt"})
    assert "also from 12 text(s) with no label; 4 more repeat" in capsys.readouterr().err
    assert report["tokens"] > learn(tickets(), "without")[1]["tokens"] and labels_of(folder) == LABELS


def test_truncation_is_counted_and_its_limit_is_kept(learn, capsys):
    folder, _ = learn([*tickets(), {"text": "zzz " * 9, "label": "billing"}], max_steps=1, **{"dataset.max_seq_len": 9})
    assert "1 truncated to 9 tokens" in capsys.readouterr().err and lowprec.load(folder).max_tokens == 9


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"compile": True}, "compile is for causal"),
        ({"qat.format": "q4_0"}, "qat is for causal"),
        ({"lora.base_format": "q4_0"}, "lora.base_format is for causal"),
        ({"dpo.beta": 0.1}, "dpo trains a causal"),
        ({"generation.choices": ["a", "b"]}, "among its own labels"),
        ({"folds": 1}, "at least 2"),
        ({"target_precision": 95}, "at most 1"),
        ({"metric": "acuracy"}, "Unknown metric"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(more, message, learn, tmp_path):
    with pytest.raises(ConfigError, match=message):
        learn(tickets(), **more)
    assert not (tmp_path / "run").exists()


def test_other_data_and_other_models_are_refused(learn, encoder, tmp_path):
    with pytest.raises(ConfigError, match="not labels"):
        learn([{"question": f"what is {n}", "answer": f"it is {n} and no more"} for n in range(50)])
    with pytest.raises(ConfigError, match="at least two labels"):
        learn(tickets(topics={"billing": "zzz"}))
    with pytest.raises(ConfigError, match="only embeds"):
        lowprec.load(encoder).chat("zzz")
    with pytest.raises(ConfigError, match="for encoders"):
        learn(tickets(), model=tiny_model(tmp_path / "lm"), val_fraction=0.2, folds=3)


def test_validate_and_preview(encoder, tmp_path, capsys):
    settings = ["task", f"model={encoder}", f"dataset.source={write(tmp_path / 'a.csv', tickets())}"]
    main(["validate", *settings])
    assert "steps: 8\nexpected peak memory" in capsys.readouterr().out
    main(["preview", "--config", *settings])
    assert "labelled 'billing'\n[CLS] the and zzz [SEP]" in capsys.readouterr().out
