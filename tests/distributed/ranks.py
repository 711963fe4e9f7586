"""Real processes over gloo, forked from one server that has paid for the imports, and kept for many cases."""

import datetime
import multiprocessing.connection
import os
import traceback

import torch
import torch.distributed as dist

_PRELOADED = [
    "lowprec.recipes.finetune",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "pytest",
    "hypothesis",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "qwen2", "gpt2")),
]


def _serve(rank, size, store, pipe):
    torch.set_num_threads(1)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size, timeout=timeout)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((True, function(*arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Ranks:
    """Call it with a module-level function, to run that on every rank and get the results."""

    def __init__(self, size, folder):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self.size, self.pipes, self.processes = size, [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            self.pipes.append(ours)
            self.processes.append(context.Process(target=_serve, args=(rank, size, folder / "store", theirs)))
            self.processes[-1].start()
            theirs.close()

    def __call__(self, function, *arguments):
        for pipe in self.pipes:
            pipe.send((function, arguments))
        results = {}
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            for pipe in multiprocessing.connection.wait(waiting):
                try:
                    passed, results[pipe] = pipe.recv()
                except EOFError:  # it was killed
                    passed, results[pipe] = True, "killed"
                if not passed:
                    self.close()
                    raise AssertionError(f"rank {self.pipes.index(pipe)}:\n{results[pipe]}")
        return [results[pipe] for pipe in self.pipes]

    @property
    def alive(self):
        return all(process.is_alive() for process in self.processes)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
