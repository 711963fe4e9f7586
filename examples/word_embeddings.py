"""Word embeddings in fp16: a continuous bag of words with negative sampling, trained on a UTF-8 text file.

python examples/word_embeddings.py FILE [--compare] [--near WORD ...]
"""

import argparse
import collections
import re
from pathlib import Path

import torch
import torch.nn.functional as F

from lowprec.sparse import EmbeddingBag

WIDTH, REACH, NEGATIVES, BATCH = 64, 3, 5, 512


def train(windows, noise, dtype, rounding, epochs, lr):
    """The context table, and the loss on the last twentieth of the text, which is not trained on."""
    torch.manual_seed(0)
    settings = {"lr": lr, "rounding": rounding, "output_dtype": torch.float32}
    contexts, targets = (EmbeddingBag(len(noise), WIDTH, **settings) for _ in range(2))
    for table in (contexts, targets):
        table.weight.data *= 0.1
        table.half().to(dtype)  # every dtype starts from the same values

    def loss(batch):
        around = contexts(torch.cat([batch[:, :REACH], batch[:, REACH + 1 :]], 1))
        drawn = noise.multinomial(len(batch) * NEGATIVES, replacement=True).view(-1, NEGATIVES)
        candidates = targets(torch.cat([batch[:, REACH, None], drawn], 1).view(-1, 1)).view(len(batch), -1, WIDTH)
        scores = (candidates * around[:, None]).sum(-1)
        return F.softplus(-scores[:, 0]).sum() + F.softplus(scores[:, 1:]).sum()

    trained, held_out = windows.tensor_split([len(windows) * 19 // 20])
    for _ in range(epochs):
        for rows in torch.randperm(len(trained)).split(BATCH):
            loss(trained[rows]).backward()  # which updates both tables
    with torch.no_grad():
        return contexts.weight, sum(loss(batch).item() for batch in held_out.split(BATCH)) / len(held_out)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--lr", type=float, default=0.1)
    parser.add_argument("--compare", action="store_true", help="also train in fp32, and rounding to nearest")
    parser.add_argument("--near", nargs="*", default=[], help="print these words' nearest neighbours")
    args = parser.parse_args()
    try:
        text = re.findall(r"\w+", args.file.read_text(encoding="utf-8-sig").lower())
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {args.file} as UTF-8 text: {error}")
    counts = {word: count for word, count in collections.Counter(text).most_common() if count >= 5}
    words, ids = list(counts), {word: n for n, word in enumerate(counts)}
    if sum(counts.values()) < 100:
        parser.error(f"{args.file} is too short: only words that occur five times are kept")
    if missing := [word for word in args.near if word.lower() not in ids]:
        parser.error(f"{missing[0]!r} occurs fewer than five times in {args.file}")
    windows = torch.tensor([ids[word] for word in text if word in ids]).unfold(0, 2 * REACH + 1, 1)
    noise = torch.tensor(list(counts.values())) ** 0.75
    others = [(torch.float32, "nearest"), (torch.float16, "nearest")] if args.compare else []
    for dtype, rounding in [*others, (torch.float16, "stochastic")]:
        table, loss = train(windows, noise, dtype, rounding, args.epochs, args.lr)
        print(f"{dtype}, {rounding}: held-out loss {loss:.4f}", flush=True)
    unit = F.normalize(table.detach().float())
    for word in args.near:
        nearest = (unit @ unit[ids[word.lower()]]).argsort(descending=True)[1:6]
        print(f"{word}: {', '.join(words[n] for n in nearest)}")


if __name__ == "__main__":
    main()
