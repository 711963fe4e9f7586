"""An encoder's training step, and its texts a second, beside the peers, which need the `bench` extra.

    python -m benchmarks.encoders BANKING77_FOLDER [--only train embed]

The contenders take turns on the same texts and threads, and the first turn is not counted. `embed` also tokenizes.
"""

import argparse
import copy
import csv
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download, snapshot_download
from transformers import AutoModel, AutoTokenizer

from lowprec.encoders.batch import PackedTexts
from lowprec.encoders.gguf_file import write_encoder
from lowprec.encoders.packed import PackedEncoder
from lowprec.encoders.pooling import Pooling
from lowprec.encoders.runtime import Embedder
from lowprec.encoders.weights import EncoderWeights
from lowprec.kernels.memory import reusing
from lowprec.optim import AdamW
from lowprec.optim.gradients import clip_factor, gradients, total_norm

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX = ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
BATCH, LR = 32, 5e-5


def race(title, contenders, turns, clock):
    """Each contender takes a turn's texts. The first is the peer that the others are compared with."""
    seconds, results = dict.fromkeys(contenders, 0.0), {}
    for turn, texts in enumerate(turns):
        for name, contender in contenders.items():
            began = clock()
            results[name] = contender(texts)
            if turn:
                seconds[name] += clock() - began
    count, first = sum(map(len, turns[1:])), next(iter(contenders))
    for name, spent in seconds.items():
        cosines = F.cosine_similarity(torch.as_tensor(results[name]), torch.as_tensor(results[first]))
        print(
            f"| {title} | {name} | {count / spent:.0f} | {seconds[first] / spent:.2f} | {cosines.mean():.4f} |",
            flush=True,
        )


def mean_of(states, mask):
    return F.normalize((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def loss_of(embeddings, rows):
    classes = F.normalize(torch.randn(77, embeddings.shape[1], generator=torch.Generator().manual_seed(0)))
    return F.cross_entropy(10 * embeddings @ classes.T, torch.tensor([label for _, label in rows]))


def plain_step(model, tokenizer):
    optimizer = torch.optim.AdamW(model.train().parameters(), LR, fused=True)

    def step(rows):
        inputs = tokenizer.pad({"input_ids": [ids for ids, _ in rows]}, return_tensors="pt")
        embeddings = mean_of(model(**inputs).last_hidden_state, inputs["attention_mask"])
        loss_of(embeddings, rows).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return embeddings.detach()

    return step


def our_step(model):
    encoder = PackedEncoder(model, Pooling(normalize=True), sparse_gradient=True).train()
    optimizer = AdamW(encoder.parameters(), LR)

    def step(rows):
        embeddings = encoder(PackedTexts.of([ids for ids, _ in rows]))
        loss_of(embeddings, rows).backward()
        optimizer.step(grad_scale=clip_factor(total_norm(gradients([optimizer])), 1.0))
        optimizer.zero_grad()
        return embeddings.detach()

    return step


def race_training(folder, table, turns, clock):
    """The batches are cut from the whole file sorted by length, so the plain loop has next to no padding."""
    model, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    labels = sorted({row["category"] for row in table})
    rows = [(tokenizer(row["text"])["input_ids"], labels.index(row["category"])) for row in table]
    rows.sort(key=lambda row: len(row[0]))
    batches = [rows[start : start + BATCH] for start in range(0, len(rows) - BATCH, BATCH)]
    contenders = {
        "plain loop, fp32": plain_step(copy.deepcopy(model), tokenizer),
        "lowprec, bf16": our_step(model.bfloat16()),
    }
    with reusing():  # as lowprec's own loop does
        race("train", contenders, random.Random(0).sample(batches, 1 + 4 * turns), clock)


def onnx_runtime(tokenizer):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(hf_hub_download(*ONNX), options)

    def embed(texts):
        ids, out = tokenizer(texts)["input_ids"], np.empty((len(texts), 384), np.float32)
        order = np.argsort([len(each) for each in ids])
        for places in np.array_split(order, len(texts) // BATCH):
            inputs = dict(tokenizer.pad({"input_ids": [ids[place] for place in places]}, return_tensors="np"))
            states = session.run(None, inputs | {"token_type_ids": np.zeros_like(inputs["input_ids"])})[0]
            out[places] = mean_of(torch.from_numpy(states), torch.from_numpy(inputs["attention_mask"]))
        return out

    return embed


def our_embedder(weights, path):
    write_encoder(path, weights)
    embedder = Embedder.open(path)
    return lambda texts: embedder.embed([each.ids for each in embedder.tokenizer.encode_batch_fast(texts)])


def race_embedding(folder, table, turns, clock):
    from sentence_transformers import SentenceTransformer

    contenders = {
        "sentence-transformers, fp32": SentenceTransformer(str(folder), device="cpu").encode,
        "ONNX Runtime, int8": onnx_runtime(AutoTokenizer.from_pretrained(folder)),
    }
    weights, chance = EncoderWeights.from_folder(folder), random.Random(0)
    with tempfile.TemporaryDirectory() as work:
        for format in ("q8_0", "q4_0", "bf16"):
            contenders[f"lowprec, {format}"] = our_embedder(weights.quantized(format), Path(work, f"{format}.gguf"))
    race("embed", contenders, [[row["text"] for row in chance.sample(table, 512)] for _ in range(1 + turns)], clock)


def main():
    races = {"train": race_training, "embed": race_embedding}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("banking77", type=Path, help="a folder with train.csv")
    parser.add_argument("--only", nargs="+", choices=races, default=list(races))
    parser.add_argument("--turns", type=int, default=6, help="of four steps, or of 512 texts")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    args = parser.parse_args()
    with (args.banking77 / "train.csv").open(encoding="utf-8", newline="") as file:
        table = list(csv.DictReader(file))
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    print("| Race | Contender | texts/s | against the first | cosine with it |\n|---|---|---|---|---|")
    for name in args.only:
        races[name](folder, table, args.turns, time.process_time if args.cpu_time else time.perf_counter)


if __name__ == "__main__":
    main()
