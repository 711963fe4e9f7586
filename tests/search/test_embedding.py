"""Tuning an embedder, against sentence-transformers and scikit-learn."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from sklearn.metrics import ndcg_score

import lowprec
from lowprec.data import DatasetConfig
from lowprec.data.load import load_examples
from lowprec.models import open_model
from lowprec.scoring.ranking import mrr, ndcg, rank, recall

ROWS = [
    {"anchor": f"where is my card {n}", "positive": f"the answer {'is long ' * n}{n}", "negative": f"euros {n}"}
    for n in range(6)
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return lowprec.testing.tiny_encoder(tmp_path_factory.mktemp("search") / "base")


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def one_step(base, source, folder, **more):
    """With plain SGD at a rate of 1, a weight's change is its gradient."""
    settings = {"model": base, "dataset.source": source, "output_dir": folder, "dtype": "fp32", "val_fraction": 0}
    settings |= {"metric": None, "keep_best": False, "clip_grad_norm": None, "lr_scheduler.name": "constant"}
    return settings | {"optimizer._component_": "torch.optim.SGD", "optimizer.lr": 1} | more


@pytest.fixture(scope="module")
def theirs(base):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    model = SentenceTransformer(str(base), device="cpu").float().eval()
    features = [model.preprocess([row[column] for row in ROWS]) for column in ROWS[0]]
    (loss := MultipleNegativesRankingLoss(model)(features, None)).backward()
    weights = model[0].auto_model.named_parameters()
    return loss.item(), {name: weight.detach() - weight.grad for name, weight in weights if weight.grad is not None}


def assert_same_step(folder, theirs):
    assert json.loads((folder / "report.json").read_bytes())["loss"] == pytest.approx(theirs[0], rel=1e-4)
    ours = load_file(folder / "model.safetensors")
    torch.testing.assert_close({name: ours[name] for name in theirs[1]}, theirs[1], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("tokens", [4096, 30])
def test_loss_and_gradients_are_those_of_sentence_transformers(base, theirs, tokens, tmp_path):
    settings = one_step(base, write(tmp_path / "a.jsonl", ROWS), tmp_path / "out", max_tokens_per_pass=tokens)
    lowprec.run("finetune", "embedding", settings)
    assert_same_step(tmp_path / "out", theirs)


@pytest.mark.slow
def test_two_ranks_take_the_same_step(base, theirs, tmp_path):
    settings = one_step(base, write(tmp_path / "a.jsonl", ROWS), tmp_path / "out", batch_size=3)
    words = [f"{key}={'null' if value is None else value}" for key, value in settings.items()]
    command = [sys.executable, "-m", "lowprec", "run", "--nproc_per_node", "2", "finetune", "--config", "embedding"]
    subprocess.run([*command, *words], check=True)
    assert_same_step(tmp_path / "out", theirs)


def test_a_right_document_is_never_a_negative(base, tmp_path):
    rows = [{"query": "card", "pos": ["one", "two"], "neg": ["one"]}, {"query": "euros", "pos": ["one", "two"]}]
    report = lowprec.run("finetune", "embedding", one_step(base, write(tmp_path / "a.jsonl", rows), tmp_path / "out"))
    assert report["loss"] == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sentence1,sentence2\na,b", "column_map.query=NAME"),
        ("query,passage,label\na,b,0", "may mark some pairs"),
        ("query,answer,is_correct\na,b,1", "may mark some pairs"),
    ],
)
def test_an_unclear_layout_is_refused(base, text, message, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(lowprec.ConfigError, match=message):
        load_examples(DatasetConfig(str(tmp_path / "a.csv")), open_model(base).tokenizer, form="search")


def test_queries_and_documents_take_their_own_prompts(base, tmp_path):
    (tmp_path / "a.csv").write_text("Export\nQuestion;Answer;Negative_1\ncard;euros;\n;lost;\n")
    tokenizer = open_model(base).tokenizer
    expected = [each.ids for each in tokenizer.encode(["where card", "is euros"])]
    tokenizer.prompts = {"query": "where ", "passage": "is "}
    pairs = load_examples(DatasetConfig(str(tmp_path / "a.csv")), tokenizer, form="search")
    assert [row.encoded.ids for row in (*pairs.rows, *pairs.documents)] == expected


@given(st.integers(0, 999), st.integers(1, 14))
def test_the_metrics_are_scikit_learns(seed, count):
    random = np.random.default_rng(seed)
    query, documents, right = random.normal(size=(1, 4)), random.normal(size=(30, 4)), random.permutation(30)[:count]
    [ranking] = rank(query, documents, [frozenset(right.tolist())], [""] * 30)
    is_right, cosines = np.isin(np.arange(30), right), (query @ documents.T)[0]
    first_ten = is_right[np.argsort(-cosines)][:10]
    assert ndcg(ranking) == pytest.approx(ndcg_score([is_right], [cosines], k=10))
    assert recall(ranking) == first_ten.sum() / count
    assert mrr(ranking) == (1 / (first_ten.argmax() + 1) if first_ten.any() else 0)


def test_a_model_that_tells_nothing_apart_scores_nothing():
    assert ndcg(rank(np.ones((1, 2)), np.ones((30, 2)), [frozenset([0])], [""] * 30)[0]) == 0


def test_from_pairs_to_a_gguf_with_the_untuned_scores_beside(base, tmp_path):
    from sentence_transformers import SentenceTransformer

    run, gguf, settings = tmp_path / "run", tmp_path / "gguf", {"val_fraction": 0.3, "keep_best": False}
    tuned = lowprec.run("finetune", "embedding", {"model": base, "output_dir": run, "optimizer.lr": 0.01} | settings)
    assert "that got worse" in (run / "report.html").read_text() and tuned["scores"] != tuned["initial_scores"]
    stock = SentenceTransformer(str(run), device="cpu").float().encode(["my card"])
    np.testing.assert_allclose(lowprec.load(run).embed(["my card"]), stock, atol=0.03)
    quantized = lowprec.run("quantize", None, {"model": run, "output_dir": gguf})
    evaluated = lowprec.run("evaluate", None, {"model": gguf, "output_dir": tmp_path / "scores"})
    assert evaluated["scores"] == quantized["scores"] and evaluated["scored_examples"] == tuned["scored_examples"]
    assert evaluated["reference_scores"] == quantized["reference_scores"]
    assert evaluated["reference_scores"]["ndcg"] == pytest.approx(tuned["initial_scores"]["ndcg"], abs=0.05)
    (tmp_path / "corpus.txt").write_text("".join(f"How do I ask {number}?\n" for number in range(50)))
    more = {"model": gguf, "corpus.source": tmp_path / "corpus.txt", "output_dir": tmp_path / "more"}
    assert lowprec.run("evaluate", None, more)["scores"]["ndcg"] < evaluated["scores"]["ndcg"]


def test_a_resumed_run_ends_as_an_unbroken_one(base, tmp_path):
    settings = {"model": base, "batch_size": 16, "lr_scheduler.name": "constant", "save_every_n_steps": 1}
    settings |= {"keep_best": False, "resume_from_checkpoint": True}
    for folder, steps in (("whole", 2), ("parts", 1), ("parts", 2)):
        lowprec.run("finetune", "embedding", settings | {"output_dir": tmp_path / folder, "max_steps": steps})
    assert len({(tmp_path / folder / "model.safetensors").read_bytes() for folder in ("whole", "parts")}) == 1
