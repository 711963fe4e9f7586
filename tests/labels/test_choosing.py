"""What `task` makes of its data, before any model is opened."""

import pytest

from lowprec import ConfigError
from lowprec.cli.runner import prepare
from lowprec.readers.sources import list_files
from lowprec.testing import tiny_model
from lowprec.training.auto_model import CAUSAL_LM, ENGLISH_ENCODER, MULTILINGUAL_ENCODER, is_english
from tests.labels.conftest import run_task, tickets, write

SENTENCES = {
    "en": ["I was charged twice for the order that I made last week", "Where is my parcel?", "turn off the lights"],
    "de": ["Die Lieferung ist leider noch nicht bei mir in der Firma angekommen", "Was kostet das?"],
    "nl": ["Mijn pakket is niet op tijd of helemaal niet in de winkel aangekomen", "Wat is dat?"],
    "es": ["Me han cobrado dos veces el pedido de la semana pasada", "No puedo entrar a mi cuenta"],
    "id": ["Saya ditagih dua kali untuk pesanan yang saya buat minggu lalu", "Di mana paket saya?"],
    "ja": ["先週の注文で二重に請求されました", "荷物はどこですか"],
}


def test_only_english_is_english():
    assert [name for name, texts in SENTENCES.items() if is_english(texts)] == ["en"]
    assert not any(is_english(SENTENCES["en"] * 2 + SENTENCES[other]) for other in ("de", "id", "ja"))


def chosen(tmp_path, rows, *overrides):
    return prepare("finetune", "task", [f"dataset.source={write(tmp_path / 'rows.jsonl', rows)}", *overrides]).cfg


def test_labels_get_an_encoder_with_its_own_keys_and_the_command_line_wins(tmp_path):
    cfg = chosen(tmp_path, tickets(), "epochs=2")
    assert (cfg.model, cfg.epochs, cfg.batch_size) == (ENGLISH_ENCODER, 2, 32)
    assert cfg.optimizer.lr < 3e-4 and not cfg.keep_best and cfg.for_encoder is None
    german = [{"text": f"{text} {n}", "labels": ["a", "b"][: n % 3]} for n in range(9) for text in SENTENCES["de"]]
    assert chosen(tmp_path, german).model == MULTILINGUAL_ENCODER


def test_anything_else_gets_the_causal_lm(tmp_path):
    free = [{"question": f"What is {n} and {n}?", "answer": f"It is {2 * n}."} for n in range(40)]
    turns = [("user", "hi"), ("assistant", "hello"), ("user", "{text}"), ("assistant", "{label}")]
    chats = [{"messages": [{"role": role, "content": said.format(**row)} for role, said in turns]} for row in tickets()]
    for rows, more in ((free, []), (chats, []), (tickets(), ["qat.format=q4_0"]), (tickets(), ["dataset.system=Hi"])):
        cfg = chosen(tmp_path, rows, *more)
        assert (cfg.model, cfg.batch_size, cfg.optimizer.lr, cfg.keep_best) == (CAUSAL_LM, 8, 3e-4, True)


def test_english_pairs_get_the_causal_lm_unless_they_need_an_encoder(tmp_path):
    pairs = [{"premise": row["text"], "hypothesis": "I want to have it", "label": row["label"]} for row in tickets()]
    assert chosen(tmp_path, pairs).model == CAUSAL_LM
    assert chosen(tmp_path, pairs, "folds=3").model == ENGLISH_ENCODER
    assert chosen(tmp_path, [*pairs, pairs[0] | {"premise": "Where is it?", "label": ""}]).model == ENGLISH_ENCODER


def test_a_resumed_run_keeps_its_model(tmp_path):
    model = tiny_model(tmp_path / "lm")
    run_task(model, write(tmp_path / "rows.jsonl", tickets()), tmp_path / "run", max_steps=1)
    for resume in ("true", tmp_path / "run/checkpoints/step-000001"):
        cfg = chosen(tmp_path, tickets(), f"resume_from_checkpoint={resume}", f"output_dir={tmp_path / 'run'}")
        assert (cfg.model, cfg.batch_size) == (str(model), 8)


def test_several_sources_are_read_in_their_order_and_once_each(encoder, tmp_path):
    first, second = write(tmp_path / "z.csv", tickets()[:20]), write(tmp_path / "a, b.jsonl", tickets()[20:])
    assert list_files(f"[{first}, {tmp_path}/*.jsonl, {first}]").files == [first, second]
    assert run_task(encoder, [first, second], tmp_path / "run", folds=2, max_steps=1)["scored_examples"] == 36
    with pytest.raises(ConfigError, match=r"No such data file.*y\.csv"):
        list_files(f"[{first}, {tmp_path}/y.csv]")
