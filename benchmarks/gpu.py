"""Every GPU figure beside its peers, with no network: python -m benchmarks.gpu [--only convert adamw ...]

The peers need the `bench-gpu` extra. A contender that fails is listed with its error, and the exit status is then 1.
`--toy` shrinks every size, to try the benchmark itself; with `--device cpu` that needs no GPU.
"""

import argparse
import importlib
import json
import random
import signal
import sys
import tempfile
from functools import cached_property, partial
from pathlib import Path

import torch
import transformers

import lowprec
from benchmarks import decode, kernels, train
from benchmarks.contenders import Task, padded, recipe, recipe_to_gguf
from benchmarks.random_models import LLAMA_1B, LLAMA_7B, TOY, save_random
from lowprec.export.files import write_gguf
from lowprec.models import open_model
from lowprec.models.weights import read_weights

_UNQUANTIZED = {"quantize": False, "compress_state_dict": False}
# The module and class of each AdamW, with the options that give it this width of state.
OPTIMIZERS = {
    "16-bit state": {
        "lowprec": ("lowprec.optim", "AdamW", {}),
        "optimi": ("optimi", "AdamW", {"kahan_sum": False}),
        "flashoptim": ("flashoptim", "FlashAdamW", _UNQUANTIZED | {"master_weight_bits": None}),
        "torchao": ("torchao.optim", "_AdamW", {"bf16_stochastic_round": True}),
    },
    "16-bit state, Kahan": {
        "lowprec": ("lowprec.optim", "AdamW", {"rounding": "kahan"}),
        "optimi": ("optimi", "AdamW", {"kahan_sum": True}),
        "flashoptim": ("flashoptim", "FlashAdamW", _UNQUANTIZED),
    },
    "8-bit state": {
        "lowprec": ("lowprec.optim", "AdamW", {"state_bits": 8}),
        "flashoptim": ("flashoptim", "FlashAdamW", {"master_weight_bits": None}),
        "torchao": ("torchao.optim", "AdamW8bit", {"bf16_stochastic_round": True}),
    },
}
TABLES = "convert", "adamw", "long", "short", "qlora", "decode"


class Bench:
    def __init__(self, device, work, toy):
        self.device, self.work, self.toy, self.failed = device, work, toy, False

    @cached_property
    def model(self):
        return save_random(self.work / "model", TOY if self.toy else LLAMA_1B, None)

    def ready(self, makers):
        """What each of `makers` returns, leaving out those that fail."""
        made = {}
        for name, make in makers.items():
            try:
                made[name] = make()
            except (Exception, SystemExit) as error:
                print(f"  {name} FAILED: {type(error).__name__}: {str(error).strip().splitlines()[-1:]}", flush=True)
                self.failed = True
        return made

    def race(self, makers, rounds, repeats=1):
        """Median seconds a call, taking turns, after calls that compile."""

        def timed(function):
            for _ in range(repeats):
                function()
            if self.device != "cpu":
                torch.cuda.synchronize()

        def warm(make):
            function = partial(timed, make())
            function(), function()
            return function

        functions = self.ready({name: partial(warm, make) for name, make in makers.items()})
        times = kernels.race(list(functions.values()), rounds)
        return {name: seconds / repeats for name, seconds in zip(functions, times, strict=True)}

    @cached_property
    def copy_speed(self):
        x = torch.ones(1 << (16 if self.toy else 28), device=self.device)
        return 2 * x.nbytes / self.race({"copy": lambda: partial(torch.empty_like(x).copy_, x)}, 9, 10)["copy"]

    def bandwidth(self, size, seconds):
        return f"{size / seconds / 1e9:.0f} GB/s, {size / seconds / self.copy_speed:.0%} of a copy"

    def convert(self):
        x = torch.randn(1 << (16 if self.toy else 28), device=self.device)
        makers = {
            dtype: partial(partial, lowprec.convert, x, dtype, rounding="stochastic", seed=0)
            for dtype in (torch.bfloat16, torch.float16)
        }
        for dtype, seconds in self.race(makers, 9, 10).items():
            print(f"  stochastic, to {dtype}: {self.bandwidth(6 * len(x), seconds)}")

    def adamw(self):
        shapes = kernels.SHAPES["135M"][:2] if self.toy else kernels.SHAPES["1B"] * 4
        count = sum(rows * columns for rows, columns in shapes)

        def make(module, name, options):
            weights = [torch.randn(shape, dtype=torch.bfloat16, device=self.device) for shape in shapes]
            for weight in weights:
                weight.requires_grad_().grad = torch.randn_like(weight)
            return getattr(importlib.import_module(module), name)(weights, lr=1e-5, **options).step

        for width, entries in OPTIMIZERS.items():
            times = self.race({name: partial(make, *entry) for name, entry in entries.items()}, 9, 5)
            for name, seconds in times.items():
                moved = f"; {self.bandwidth(14 * count, seconds)}" * ((width, name) == ("16-bit state", "lowprec"))
                print(f"  {width}, {name}: {seconds / count * 1e12:.1f} ps a parameter{moved}")

    def finetune(self, entries, model, batch_size, length):
        """Contenders run one after another, since together they would not fit."""
        steps, data, draws = 4 if self.toy else 15, self.work / "data.jsonl", random.Random(0)
        # The tokenizer has a token for each digit, and its template adds 15.
        rows = ("".join(draws.choices("0123456789", k=length(draws) - 15)) for _ in range(steps * batch_size))
        data.write_text("".join(json.dumps({"input": "?", "output": row}) + "\n" for row in rows))
        task = Task(model, str(data), batch_size, steps, 2048, self.device)
        peers = {}
        for name, entry in entries.items():  # each is printed at once, in case a later one overruns
            for result in self.ready({name: partial(train.race, {name: entry}, task, self.work, 3)}).values():
                speed, host, _, peak = result[name]
                print(f"  {name}: {speed:,.0f} tokens/s, {peak / 1e9:.1f} GB on the GPU, {host / 1e9:.1f} on the host")
                if not name.startswith("lowprec"):
                    peers[name] = speed, peak or 1
                    continue
                for peer, (pace, size) in peers.items():
                    print(f"    against {peer}: {speed / pace:.2f} × the speed, {peak / size:.0%} of the memory")

    def full(self, batch_size, length):
        entries = {"Liger Kernel in bf16": (padded, True), "transformers with autocast": (padded, False)}
        entries["lowprec"] = (recipe, "full", "keep_last_n_checkpoints=0")
        entries["lowprec, compiled"] = (*entries["lowprec"], "compile=true")
        self.finetune(entries, self.model, batch_size, length)

    def long(self):
        self.full(4, lambda _: 64 if self.toy else 2048)

    def short(self):
        """GSM8K's examples average 220 tokens."""
        self.full(2 if self.toy else 32, lambda draws: round(draws.lognormvariate(5.34, 0.32)))

    def qlora(self):
        model = save_random(self.work / "7b", TOY if self.toy else LLAMA_7B, None)
        entry = (recipe_to_gguf, "qlora", "lora.base_method=rtn", "dtype=fp16", "enable_activation_checkpointing=true")
        self.finetune({"lowprec, from load to GGUF": entry}, model, 4, lambda _: 64 if self.toy else 512)

    def decode(self):
        source, prompt = open_model(self.model), list(range(100, 132))
        dtype = lowprec.get_dtype("auto", self.device)

        def stock(**options):
            model = transformers.AutoModelForCausalLM.from_pretrained(self.model, dtype=dtype).to(self.device)
            ids, length = torch.tensor([prompt], device=self.device), decode.NEW
            return partial(model.generate, ids, min_new_tokens=length, max_new_tokens=length, **options)

        def ours(format):
            write_gguf(path := self.work / f"{format}.gguf", source, read_weights(source), format)
            return partial(decode.ours(path, self.device, dtype), prompt, decode.NEW)

        makers = {"transformers": stock, "transformers, compiled": partial(stock, cache_implementation="static")}
        makers |= {f"lowprec, {format}": partial(ours, format) for format in ("bf16", "q8_0", "q4_0")}
        times = self.race(makers, 5)
        for name, seconds in times.items():
            first, pace = next(iter(times.items()))
            print(f"  {name}: {decode.NEW / seconds:.0f} tokens/s, {pace / seconds:.2f} × {first}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--toy", action="store_true")
    args = parser.parse_args()
    lowprec.get_device(args.device)
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a time limit leaves no files or children
    print(torch.cuda.get_device_name() if args.device == "cuda" else "CPU", "with torch", torch.__version__)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args.device, Path(folder), args.toy)
        for table in args.only:
            print(f"\n{table}", flush=True)
            bench.ready({table: getattr(bench, table)})
            torch.cuda.empty_cache()  # training runs in other processes
    sys.exit(bench.failed)


if __name__ == "__main__":
    main()
