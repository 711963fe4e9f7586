"""Speed and memory on one GGUF file, beside llama.cpp: python -m benchmarks.gguf_file FILE [--shape-of MODEL]

Needs llama-cpp-python, built for this CPU: CMAKE_ARGS=-DGGML_NATIVE=ON pip install llama-cpp-python
Each contender has a process of its own, and they take turns. With --shape-of, a FILE that does not exist is written
first: that model in Q4_K_M, with one matrix of each shape and format standing for all, since values cost no time.
"""

import argparse
import multiprocessing
import os
import re
import statistics
import time
from pathlib import Path

THREADS = int(os.environ.get("OMP_NUM_THREADS", os.cpu_count()))


def write_like(model, path):
    from lowprec.export.files import write_gguf
    from lowprec.formats import FORMATS
    from lowprec.models import open_model
    from lowprec.models.weights import weight_reader
    from lowprec.quant import quantize

    source, made = open_model(model), {}
    read, layout = weight_reader(source), source.layout

    def weight(name, format):
        if format not in FORMATS:
            return read(name)
        if (kind := (layout.shapes[name], format)) not in made:
            made[kind] = quantize(layout.by_output(name, read(name)), format)
        return made[kind]

    write_gguf(path, source, ((name, weight(name, each)) for name, each in layout.plan("q4_k_m").items()), "q4_k_m")


def ours(path):
    import torch

    from lowprec.decoding.backends import load_for_decoding
    from lowprec.decoding.decoder import Decoder
    from lowprec.decoding.sampling import Sampling
    from lowprec.models import open_model

    source = open_model(str(path), for_decoding=True)
    model = load_for_decoding(source, torch.device("cpu"), torch.bfloat16)

    def run(prompt, new):
        decoder = Decoder(model, source.tokenizer, Sampling(new, new))
        decoder.engine.speculates = False  # what guessing ahead gains depends on the text
        list(decoder.tokens([prompt], [torch.Generator()]))
        decoder.engine.close()  # so that the next round finds nothing cached

    return run


def theirs(path, flash):
    """Only its forward passes are timed, where ours also choose each token."""
    from llama_cpp import Llama

    model = Llama(str(path), n_ctx=512, flash_attn=flash, verbose=False, n_threads=THREADS, n_threads_batch=THREADS)

    def run(prompt, new):
        model.reset()
        for tokens in (prompt, *([1000 + step] for step in range(new - 1))):
            model.eval(tokens)

    return run


def serve(pipe, load, *arguments):
    """Answer each job with its seconds and the peak memory so far. The first answer is for loading."""
    began = time.perf_counter()
    run = load(*arguments)
    while True:
        peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
        pipe.send((time.perf_counter() - began, peak))
        if (job := pipe.recv()) is None:
            return
        began = time.perf_counter()
        run(*job)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--shape-of", metavar="MODEL")
    parser.add_argument("--prompt", type=int, default=256)
    parser.add_argument("--new", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="without llama.cpp")
    args = parser.parse_args()
    if args.shape_of and not args.file.exists():
        write_like(args.shape_of, args.file)
    contenders = {"lowprec": (ours, args.file)}
    if not args.alone:
        contenders |= {"llama.cpp": (theirs, args.file, False), "with flash attention": (theirs, args.file, True)}

    context, pipes, loading, peaks = multiprocessing.get_context("spawn"), {}, {}, {}
    for name, contender in contenders.items():
        pipes[name], its_end = context.Pipe()
        context.Process(target=serve, args=(its_end, *contender), daemon=True).start()
        its_end.close()
        loading[name], _ = pipes[name].recv()
    jobs = {"prompt": (list(range(1000, 1000 + args.prompt)), 1), "decoding": ([1000], args.new)}
    times = {(name, phase): [] for name in pipes for phase in jobs}
    for _ in range(args.rounds):
        for phase, job in jobs.items():
            for name, pipe in pipes.items():
                pipe.send(job)
                seconds, peaks[name] = pipe.recv()
                times[name, phase].append(seconds)
    for pipe in pipes.values():
        pipe.send(None)

    print(f"{args.file.stat().st_size / 1e6:,.0f} MB, {THREADS} threads\n")
    print("| | Prompt, tokens/s | Decoding, tokens/s | Peak RSS, MB | Importing and loading, s |\n" + "|---" * 5 + "|")
    for name in pipes:
        prompt, decoding = (statistics.median(times[name, phase]) for phase in jobs)
        speeds = f"{args.prompt / prompt:.1f} | {args.new / decoding:.1f}"
        print(f"| {name} | {speeds} | {peaks[name] / 1e6:,.0f} | {loading[name]:.1f} |")


if __name__ == "__main__":
    main()
