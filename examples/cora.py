"""A GCN and a GAT on Cora, with weights, activations and optimizer state all in bf16.

    python examples/cora.py FOLDER [--models gcn gat] [--dtypes bf16 fp32] [--seeds 10]

FOLDER holds two tab-separated files with headers. nodes.tsv: id, label, split (train, val or test) and words, the
indices of the words present. edges.tsv: src and dst, in both directions.
"""

import argparse
import csv
import statistics
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import lowprec
from lowprec.graph import Graph, edge_softmax, gsddmm, gspmm
from lowprec.nn.functional import linear


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


class Cora:
    def __init__(self, folder, device):
        nodes = sorted(read(folder / "nodes.tsv"), key=lambda node: int(node["id"]))
        links = [(int(edge["src"]), int(edge["dst"])) for edge in read(folder / "edges.tsv")]
        src, dst = torch.tensor(links + [(n, n) for n in range(len(nodes))], device=device).T
        degree = dst.bincount().float()
        self.graph, self.norm = Graph(src, dst), (degree[src] * degree[dst]).rsqrt()
        # The bags of words are a graph too, from words to papers, which spares a 99% empty matrix.
        present = [(int(word), n) for n, node in enumerate(nodes) for word in node["words"].split()]
        word, paper = torch.tensor(present, device=device).T
        self.words, self.share = Graph(word, paper), 1 / paper.bincount()[paper]
        self.labels = torch.tensor([int(node["label"]) for node in nodes], device=device)
        self.split = {
            name: torch.tensor([n for n, node in enumerate(nodes) if node["split"] == name], device=device)
            for name in ("train", "val", "test")
        }
        self.vocabulary, self.classes = int(word.max()) + 1, int(self.labels.max()) + 1

    def project(self, weight, dropout, training):
        """The row-normalised features, after dropout, times `weight`."""
        table = F.pad(weight, (0, 0, 0, self.words.num_nodes - len(weight)))
        shares = F.dropout(self.share.to(weight.dtype), dropout, training)
        return gspmm(self.words, "mul", "sum", table, shares)[: len(self.labels)]


def glorot(*shape, fans):
    """bf16 holds these values exactly, so that every dtype starts from the same weights."""
    return nn.Parameter(((2 * torch.rand(shape) - 1) * (6 / fans) ** 0.5).bfloat16().float())


class GCN(nn.Module):
    """Kipf and Welling, 2017."""

    lr, epochs = 0.01, 200

    def __init__(self, data, hidden=16):
        super().__init__()
        self.first = glorot(data.vocabulary, hidden, fans=data.vocabulary + hidden)
        self.second = glorot(data.classes, hidden, fans=data.classes + hidden)
        self.decayed = [self.first]

    def forward(self, data):
        norm = data.norm.to(self.first.dtype)
        h = gspmm(data.graph, "mul", "sum", data.project(self.first, 0.5, self.training), norm).relu()
        return gspmm(data.graph, "mul", "sum", linear(F.dropout(h, 0.5, self.training), self.second), norm)


class Attention(nn.Module):
    def __init__(self, heads, width):
        super().__init__()
        self.source, self.destination = (glorot(heads, width, fans=width + 1) for _ in range(2))
        self.bias = nn.Parameter(torch.zeros(heads, width))

    def forward(self, graph, h):
        h = h.view(len(h), *self.bias.shape)
        scores = gsddmm(graph, "add", (h * self.source).sum(-1), (h * self.destination).sum(-1))
        attention = F.dropout(edge_softmax(graph, F.leaky_relu(scores, 0.2)), 0.6, self.training)
        h = F.dropout(h, 0.6, self.training)
        return (gspmm(graph, "mul", "sum", h, attention[..., None]) + self.bias).flatten(1)


class GAT(nn.Module):
    """Veličković et al., 2018."""

    lr, epochs = 0.005, 600

    def __init__(self, data, heads=8, width=8):
        super().__init__()
        self.first = glorot(data.vocabulary, heads * width, fans=data.vocabulary + width)
        self.second = glorot(data.classes, heads * width, fans=data.classes + heads * width)
        self.inner, self.outer = Attention(heads, width), Attention(1, data.classes)
        self.decayed = list(self.parameters())

    def forward(self, data):
        h = F.elu(self.inner(data.graph, data.project(self.first, 0.6, self.training)))
        return self.outer(data.graph, linear(F.dropout(h, 0.6, self.training), self.second))


def train(kind, data, dtype, seed):
    """Test accuracy, in percent, at the lowest validation loss, which is measured every fifth epoch."""
    torch.manual_seed(seed)
    model = kind(data).to(data.labels.device, dtype)
    optimizer = lowprec.optim.AdamW(model.parameters(), model.lr, weight_decay=0)

    def loss(logits, name):
        return F.cross_entropy(logits[data.split[name]].float(), data.labels[data.split[name]])

    best, predicted = float("inf"), None
    for epoch in range(1, model.epochs + 1):
        penalty = 2.5e-4 * sum(weight.float().square().sum() for weight in model.decayed)  # the papers' L2
        (loss(model.train()(data), "train") + penalty).backward()
        optimizer.step()
        optimizer.zero_grad()
        if epoch % 5 == 0:
            with torch.no_grad():
                logits = model.eval()(data)
            if (validation := loss(logits, "val")) < best:
                best, predicted = validation, logits.argmax(1)
    return 100 * (predicted == data.labels)[data.split["test"]].float().mean().item()


def main():
    kinds = {"gcn": GCN, "gat": GAT}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=kinds, default=list(kinds))
    parser.add_argument("--dtypes", nargs="+", choices=["bf16", "fp32"], default=["bf16"])
    parser.add_argument("--seeds", type=int, default=1, help="run seeds 0 to this, less one")
    parser.add_argument("--device")
    args = parser.parse_args()
    if not all((args.folder / name).is_file() for name in ("nodes.tsv", "edges.tsv")):
        parser.error(f"{args.folder} must hold nodes.tsv and edges.tsv")
    device = lowprec.get_device(args.device)
    data = Cora(args.folder, device)
    for name in args.models:
        for dtype in args.dtypes:
            scores = [train(kinds[name], data, lowprec.get_dtype(dtype, device), seed) for seed in range(args.seeds)]
            print(f"{name} {dtype}: {statistics.mean(scores):.2f}% ± {statistics.pstdev(scores):.2f}", flush=True)


if __name__ == "__main__":
    main()
