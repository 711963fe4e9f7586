"""Prompt and decode speed beside llama.cpp on the same file: python -m benchmarks.decode [MODEL] [--large]

Needs llama-cpp-python, built for this CPU: CMAKE_ARGS=-DGGML_NATIVE=ON pip install llama-cpp-python
"""

import argparse
import tempfile
from pathlib import Path

import torch

from benchmarks.kernels import race
from benchmarks.random_models import FAMILIES, LLAMA_1B, SMALL, save_random
from lowprec.decoding.backends import load_for_decoding
from lowprec.decoding.decoder import Decoder
from lowprec.decoding.sampling import Sampling
from lowprec.export.files import write_gguf
from lowprec.kernels import kernel_set
from lowprec.models import open_model
from lowprec.models.weights import read_weights

PROMPT, NEW = list(range(1000, 1512)), 128


def ours(path, device="cpu", dtype=torch.bfloat16):
    source = open_model(str(path))
    model = load_for_decoding(source, torch.device(device), dtype)

    def run(prompt, new):
        list(decoders[new].tokens([prompt], [torch.Generator()]))
        decoders[new].engine.close()  # so that the next round finds nothing cached

    decoders = {new: Decoder(model, source.tokenizer, Sampling(new, new)) for new in (1, NEW)}
    decoders[NEW].engine.speculates = False  # random weights repeat themselves, which would flatter guessing ahead
    return run


def theirs(path, flash):
    """Only its forward passes are timed, where ours also choose each token."""
    from llama_cpp import Llama

    threads = {"n_threads": torch.get_num_threads(), "n_threads_batch": torch.get_num_threads()}
    model = Llama(str(path), n_ctx=1024, flash_attn=flash, verbose=False, **threads)

    def run(prompt, new):
        model.reset()
        for tokens in (prompt, *([token] for token in PROMPT[: new - 1])):
            model.eval(tokens)

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMALL)
    parser.add_argument("--large", action="store_true", help="Llama-3.2-1B's shape, with random weights")
    parser.add_argument("--shape", choices=FAMILIES, help="another model's shape, with random weights")
    parser.add_argument("--formats", nargs="+", default=["q4_0", "iq4_nl", "q8_0", "bf16"])
    parser.add_argument("--alone", action="store_true", help="without llama.cpp")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    x, y = torch.ones(1 << 26), torch.zeros(1 << 26)
    copy = 2 * x.nbytes / race([lambda: y.copy_(x)], 7)[0] / 1e9
    print(f"Kernels: {kernel_set(torch.device('cpu'))}, threads: {torch.get_num_threads()}, a copy: {copy:.1f} GB/s\n")
    print("| Format | Phase | tokens/s | GB/s | llama.cpp's tokens/s | ratio |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        shape = LLAMA_1B if args.large else FAMILIES.get(args.shape)
        source = open_model(save_random(Path(folder, "random"), shape) if shape else args.model)
        path = Path(folder, "model.gguf")
        for format in args.formats:
            size = write_gguf(path, source, read_weights(source), format)["bytes"]
            runners = [ours(path), *(() if args.alone else (theirs(path, flash) for flash in (False, True)))]
            for phase, count, job in (("prompt", len(PROMPT), (PROMPT, 1)), ("decode", NEW, (PROMPT[:1], NEW))):
                times = race([lambda run=run, job=job: run(*job) for run in runners], args.rounds)
                speed, *peers = (count / seconds for seconds in times)
                read = f"{speed * size / 1e9:.1f}" if phase == "decode" else ""
                versus = f"{max(peers):.0f} | {speed / max(peers):.2f}" if peers else " | "
                print(f"| {format} | {phase} | {speed:.0f} | {read} | {versus} |", flush=True)


if __name__ == "__main__":
    main()
