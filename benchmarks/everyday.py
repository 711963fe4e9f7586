"""What a user meets outside the matmul: a busy neighbour, starting up, sampling, and answers that copy.

    python -m benchmarks.everyday GSM8K_FOLDER [--only neighbour start sampling guessing]

Times are medians of interleaved runs, with SmolLM2-135M, in Q4_0 where it decodes.
"""

import argparse
import contextlib
import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import lowprec
from benchmarks.kernels import race
from benchmarks.random_models import SMALL
from lowprec.chat.prompts import prompt_ids
from lowprec.decoding.backends import load_for_decoding
from lowprec.decoding.decoder import Decoder
from lowprec.decoding.sampling import Sampling
from lowprec.export.files import write_gguf
from lowprec.kernels.threads import load, thread_count
from lowprec.models import open_model
from lowprec.models.weights import read_weights
from lowprec.training import loop

FREE_TEXTS = [
    "Tell a story about a lighthouse.",
    "Why is the sky blue?",
    "How do I make bread?",
    "What is a black hole?",
]


class Writer:
    def __init__(self, file):
        self.source = open_model(str(file), for_decoding=True)
        self.model = load_for_decoding(self.source, torch.device("cpu"), torch.bfloat16)

    def decoder(self, tokens=64, speculates=True, **settings):
        decoder = Decoder(self.model, self.source.tokenizer, Sampling(tokens, tokens, **settings))
        decoder.engine.speculates = speculates
        return decoder

    def write(self, decoder, prompts, batch_size=1):
        answers = list(decoder.complete([prompt_ids(self.source.tokenizer, each) for each in prompts], batch_size))
        decoder.engine.close()
        return answers


def speed(decoder):
    return decoder.report()["decode_tokens_per_second"]


@contextlib.contextmanager
def busy_process():
    """Gives a function that sets whether it runs."""
    spinner = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield lambda runs: spinner.send_signal(signal.SIGCONT if runs else signal.SIGSTOP)
    finally:
        spinner.kill()


def neighbour(file, data, rounds):
    most = torch.get_num_threads()
    # Whether the neighbour runs, and the threads: a fixed number, or left to follow the load.
    cases = [(False, 1), (True, None), (True, most), (False, None), (False, most)]
    writer, step, seconds = Writer(file), loop.train_step, dict.fromkeys(cases, 0.0)
    decoders = {case: writer.decoder(128, speculates=False) for case in cases}
    with busy_process() as set_busy:

        def in_every_case(model, updater, run, number):
            for case in cases:
                set_busy(case[0])
                with fixed_threads(case[1]):
                    line = step(model, updater, run, number)
                seconds[case] += line["seconds"] * (number > 1)
            return line

        loop.train_step = in_every_case
        settings = {"model": SMALL, "dataset.source": str(data), "batch_size": 2, "max_steps": 1 + rounds}
        lowprec.run(
            "finetune", "full", settings | {"output_dir": str(file.parent / "run"), "keep_last_n_checkpoints": 0}
        )
        loop.train_step = step
        for case in cases * rounds:
            set_busy(case[0])
            with thread_count(case[1]):
                writer.write(decoders[case], FREE_TEXTS[:1])
    print("| Neighbour | Threads | Training, against one idle thread | Decoding |\n|---|---|---|---|")
    for case in cases:
        ratios = seconds[cases[0]] / seconds[case], speed(decoders[case]) / speed(decoders[cases[0]])
        print(f"| {'busy' if case[0] else 'none'} | {case[1] or 'following'} | {ratios[0]:.2f} | {ratios[1]:.2f} |")


@contextlib.contextmanager
def fixed_threads(count):
    """Within a run that follows the load."""
    following = load.most
    if count:
        load.most = None
        torch.set_num_threads(count)
    yield
    load.most = following


def start(file, data, rounds):
    peaks = []

    def first_token():
        command = [sys.executable, "-m", "lowprec", "run", "generate", f"model={file}", "max_new_tokens=200"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            assert process.stdout.read(1)
            status = Path(f"/proc/{process.pid}/status").read_text()
            peaks.append(int(status.partition("VmHWM:")[2].split()[0]) * 1024)
            process.kill()

    def import_torch():  # without the time that it takes to exit
        subprocess.run([sys.executable, "-c", "import os, torch; os._exit(0)"], check=True)

    def import_torch_and_exit():
        subprocess.run([sys.executable, "-c", "import torch"], check=True)

    ours, bare, whole = race([first_token, import_torch, import_torch_and_exit], 2 * rounds)
    print(f"A first token: {ours:.2f} s, {ours / whole:.2f} × `import torch` ({ours / bare:.2f} × without its exit).")
    print(f"Peak memory: the file's size plus {(max(peaks) - file.stat().st_size) / 1e6:.0f} MB.")


def sampling(file, data, rounds):
    writer = Writer(file)
    for batch_size in (1, 16):
        pair = writer.decoder(speculates=False), writer.decoder(speculates=False, temperature=1.0, top_p=0.95)
        for decoder in pair * rounds:
            writer.write(decoder, (FREE_TEXTS * 4)[:batch_size], batch_size)
        print(f"top_p=0.95 against greedy, in a batch of {batch_size}: {speed(pair[1]) / speed(pair[0]):.2f}")


def guessing(file, data, rounds):
    writer = Writer(file)
    questions = [json.loads(line)["question"] for line in data.read_text(encoding="utf-8").splitlines()[:12]]
    texts = [" ".join(questions[first::4]) for first in range(4)]
    copies = [f"Copy this text exactly.\n\n{text}" for text in texts]
    for title, prompts in (("copying", copies), ("free text", FREE_TEXTS)):
        pair = writer.decoder(96, speculates=False), writer.decoder(96)
        answers = {tuple(writer.write(decoder, prompts)) for decoder in pair * rounds}
        assert len(answers) == 1, "guessing changed an answer"
        print(f"Guessing ahead, {title}: {speed(pair[1]) / speed(pair[0]):.2f}")


def main():
    parts = {part.__name__: part for part in (neighbour, start, sampling, guessing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train.jsonl")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        file, source = Path(folder, "model.gguf"), open_model(SMALL)
        write_gguf(file, source, read_weights(source), "q4_0")
        for name in args.only:
            parts[name](file, args.data / "train.jsonl", args.rounds)


if __name__ == "__main__":
    main()
