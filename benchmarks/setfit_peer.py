"""SetFit on the encoder and the rows of `benchmarks.labels`: python -m benchmarks.setfit_peer BANKING77_FOLDER

Needs `pip install setfit`. Its settings are those of its paper (Tunstall et al. 2022): 20 pairs of each kind for a row,
in one epoch. Its default, every pair, would take 19 times as many steps here.
"""

import argparse
import tempfile
import time
from pathlib import Path

import datasets
from setfit import SetFitModel, Trainer, TrainingArguments

from benchmarks.encoders import MODEL
from benchmarks.predict import read


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    train, test = (read(data / name) for name in ("ten_each.csv", "test.csv"))
    rows = datasets.Dataset.from_list([{"text": row["text"], "label": row["category"]} for row in train])
    model = SetFitModel.from_pretrained(MODEL, device="cpu")
    began = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(folder, num_iterations=20, save_strategy="no", report_to="none")
        Trainer(model, arguments, rows).train()
    seconds, answers = time.process_time() - began, model.predict([row["text"] for row in test])
    right = sum(answer == row["category"] for answer, row in zip(answers, test, strict=True))
    print(f"SetFit: {right / len(test):.1%} after {seconds:.0f} CPU seconds")


if __name__ == "__main__":
    main()
