"""Bytes and time of all_reduce between two network namespaces, which this script makes and which end with it.

    python -m benchmarks.collectives --megabytes 8                # bytes at the interface
    python -m benchmarks.collectives --megabytes 256 --rate 1gbit # and time on a limited link

It needs Linux, iproute2, and root or `unshare -Ur`.
"""

import argparse
import ctypes
import datetime
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from lowprec.distributed import all_reduce
from lowprec.distributed.wire import WIRE_DTYPES

CLONE_NEWNET = 0x40000000


def call(command):
    subprocess.run(command.split(), check=True)


def connect(rank, pids, together, rate):
    """Move into a namespace whose only way out is a virtual cable to the other rank's."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        sys.exit(f"Cannot make a network namespace: {os.strerror(ctypes.get_errno())}. Run it under `unshare -Ur`.")
    pids[rank] = os.getpid()
    together.wait(20)
    if rank == 0:
        call(f"ip link add name wire0 type veth peer name wire1 netns {pids[1]}")
    together.wait(20)
    name = os.environ["GLOO_SOCKET_IFNAME"] = f"wire{rank}"
    call(f"ip address add 192.0.2.{rank + 1}/24 dev {name}")
    call(f"ip link set {name} up")
    if rate:
        call(f"tc qdisc add dev {name} root tbf rate {rate} burst 256kb latency 100ms")
    together.wait(20)


def traffic():
    """Bytes in and out of this namespace's interface, headers included."""
    line = next(line for line in Path("/proc/self/net/dev").read_text().splitlines() if "wire" in line)
    counters = line.partition(":")[2].split()
    return int(counters[0]) + int(counters[8])


def measure(reduce, x, repeats):
    """The median bytes and seconds of a call."""
    sizes, times = [], []
    for _ in range(repeats):
        dist.barrier()
        before, began = traffic(), time.perf_counter()
        reduce(x)
        dist.barrier()
        times.append(time.perf_counter() - began)
        sizes.append(traffic() - before)
    return statistics.median(sizes), statistics.median(times)


def work(rank, args, pids, together, store):
    torch.set_num_threads(1)
    connect(rank, pids, together, args.rate)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2, timeout=timeout)
    ways = {"torch fp32": dist.all_reduce}
    ways |= {name: partial(all_reduce, wire_dtype=WIRE_DTYPES[name]) for name in ("fp32", "bf16", "int8")}
    ways["bf16 async"] = lambda x: all_reduce(x, async_op=True).wait()
    x = torch.randn(int(args.megabytes * 1e6) // 4)
    for reduce in ways.values():
        reduce(x[:1000].clone())
    found = {name: measure(reduce, x, args.repeats) for name, reduce in ways.items()}
    if rank == 0:
        print(f"all_reduce of {args.megabytes:g} MB, 2 ranks, link {args.rate or 'unlimited'}")
        for name, (size, seconds) in found.items():
            timing = f"{seconds:8.3f} s {found['torch fp32'][1] / seconds:5.2f} x torch's speed" if args.rate else ""
            print(f"{name:11}{size / 1e6:9.3f} MB {size / found['fp32'][0]:7.4f} x the fp32 wire{timing}", flush=True)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=float, default=8, help="of the fp32 tensor")
    parser.add_argument("--rate", help="limit each direction, in tc's units, and report times")
    parser.add_argument("--repeats", type=int, default=3)
    args, context = parser.parse_args(), multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        shared = (args, context.Array("i", 2), context.Barrier(2), Path(folder) / "store")
        ranks = [context.Process(target=work, args=(rank, *shared)) for rank in range(2)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    sys.exit(any(process.exitcode for process in ranks))


if __name__ == "__main__":
    main()
