"""Kernel sets for other CPUs and compilers, built on demand: AVX-512 through SIMDe, and others under QEMU."""

import atexit
import functools
import hashlib
import os
import platform
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from lowprec.kernels.cpu import build
from lowprec.kernels.cpu.library import DTYPE_CODES, Addresses, Library

FLAGS = build.ISA_FLAGS
# The compiler, its flags, and the emulator if one is needed.
BUILDS = {
    "avx2-by-clang": ("clang++", [*FLAGS["avx2"], "-DLOWPREC_PLAIN_DOTS"], None),
    "avx512-on-simde": ("clang++", ["-DLOWPREC_AVX512", "-DLOWPREC_SIMDE", "-w", "-O1", *FLAGS["avx2"][1:]], None),
    "neon-on-qemu": ("aarch64-linux-gnu-g++", FLAGS["neon"], ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]),
    "no-avx-on-qemu": ("c++", FLAGS["portable"], ["qemu-x86_64", "-cpu", "core2duo"]),
}


class EmulatedLibrary:
    """Sends each call, with the memory of its tensors, to remote.cpp in the emulator."""

    def __init__(self, name, command):
        self.name, self.has_dot_products = name, False
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        atexit.register(self.process.communicate)

    def call(self, function, *arguments):
        listed = [tensor for a in arguments if isinstance(a, Addresses) for tensor in a.tensors]
        tensors = filter(torch.is_tensor, (*arguments, *listed))
        storages = {a.untyped_storage().data_ptr(): a.untyped_storage() for a in tensors}
        buffers = [torch.empty(0, dtype=torch.uint8).set_(storage).numpy() for storage in storages.values()]
        message = [struct.pack("<64sqq", f"lowprec_{function}".encode(), len(buffers), len(arguments))]
        message += [struct.pack("<q", len(buffer)) + buffer.tobytes() for buffer in buffers]

        def encode(a):
            if torch.is_tensor(a):
                index = list(storages).index(a.untyped_storage().data_ptr())
                return struct.pack("<qq", index, a.storage_offset() * a.element_size())
            if isinstance(a, Addresses):
                return struct.pack("<qq", -3, len(a.tensors)) + b"".join(map(encode, a.tensors))
            if isinstance(a, float):
                return struct.pack("<qd", -2, a)
            return struct.pack("<qq", -1, DTYPE_CODES[a] if isinstance(a, torch.dtype) else a or 0)

        self.process.stdin.write(b"".join([*message, *map(encode, arguments)]))
        self.process.stdin.flush()
        assert self.process.stdout.read(8) == bytes(8), f"{function} failed or crashed in {self.name}"
        for buffer in buffers:
            assert self.process.stdout.readinto(buffer) == len(buffer)


@functools.cache
def load(name, cache):
    compiler, flags, emulator = BUILDS[name]
    missing = [tool for tool in (compiler, *(emulator or [])[:1]) if not shutil.which(tool)]
    missing += ["SIMDe"] * ("simde" in name and not Path("/usr/include/simde").exists())
    missing += ["x86-64 Linux"] * ((platform.system(), platform.machine()) != ("Linux", "x86_64"))
    if missing:
        (pytest.fail if os.environ.get("LOWPREC_REQUIRE_EMULATORS") else pytest.skip)(f"{name} needs {missing[0]}")
    sources = b"".join(path.read_bytes() for path in sorted(build.SOURCES.rglob("*.*"))) + str(flags).encode()
    library = cache / f"{name}-{hashlib.sha256(sources).hexdigest()[:12]}.so"
    with FileLock(cache / f"{name}.lock"):  # parallel workers build it once
        if not library.exists():
            for stale in cache.glob(f"{name}-*.so"):
                stale.unlink()
            try:
                if emulator:
                    subprocess.run(
                        [compiler, Path(__file__).with_name("remote.cpp"), "-ldl", "-o", cache / name], check=True
                    )
                installed = build.SOURCES.with_name(build.library_name("portable"))
                if name == "no-avx-on-qemu" and installed.exists():  # the very file that such a CPU would load
                    shutil.copy(installed, library)
                else:
                    build.compile_library([compiler], flags, library)
            except subprocess.CalledProcessError as error:  # once, not again for each test
                pytest.exit(f"{name} does not compile: {error}", 1)
    return EmulatedLibrary(name, [*emulator, cache / name, library]) if emulator else Library(name, library)
