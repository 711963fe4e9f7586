"""Compile the C++ sources once for each instruction set.

setup.py runs this file by path, so it imports only the standard library. The libraries link to neither Python
nor torch, which lets one wheel serve every version of both.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).parent / "src"

# Never -march=native or -ffast-math. Contraction is off so that only an explicit fmadd fuses.
_FLAGS = ["-std=c++17", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fno-exceptions"]
_POSIX_FLAGS = ["-fPIC", "-fvisibility=hidden"]
_WINDOWS_LINKING = ["-static"]  # Python does not look on PATH for the DLLs of MinGW's runtime
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
ISA_FLAGS = {
    "portable": [],
    "avx2": ["-DLOWPREC_AVX2", *_AVX2],
    "avx512": ["-DLOWPREC_AVX512", *_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
    "neon": ["-DLOWPREC_NEON"],
}


def library_name(isa: str) -> str:
    return f"lowprec_{isa}{'.dll' if sys.platform == 'win32' else '.so'}"


def host_isas() -> list[str]:
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        return ["portable", "avx2", "avx512"]
    return ["portable", "neon"] if machine in ("aarch64", "arm64") else ["portable"]


def find_compiler() -> list[str] | None:
    """`CXX` if it is set, else the system's. MSVC lacks the vector extension, so Windows needs clang or gcc."""
    # On Windows gcc may spill AVX registers to a stack that it has not aligned (its bug 54412).
    usual = ["clang++", "c++", "g++"] if sys.platform == "win32" else ["c++", "clang++", "g++"]
    names = [os.environ["CXX"]] if os.environ.get("CXX") else usual
    commands = (shlex.split(name, posix=sys.platform != "win32") for name in names)
    return next((command for command in commands if shutil.which(command[0])), None)


def compile_library(compiler: Sequence[str], flags: Sequence[str], target: Path) -> None:
    """Raises CalledProcessError if the compiler refuses."""
    command = [*compiler, *_FLAGS, *(() if sys.platform == "win32" else _POSIX_FLAGS), *flags]
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder, ThreadPoolExecutor(os.cpu_count()) as pool:

        def compile_one(source: Path) -> str:
            output = str(Path(folder, source.stem + ".o"))
            subprocess.run([*command, "-c", str(source), "-o", output], check=True)
            return output

        objects = list(pool.map(compile_one, sorted(SOURCES.glob("*.cpp"))))
        linking = _WINDOWS_LINKING if sys.platform == "win32" else []
        linked = Path(folder, target.name)
        subprocess.run(
            [*command, "-shared", *linking, *objects, "-o", str(linked)],
            check=True,
        )
        linked.replace(target)  # a process that has the old library loaded keeps it whole


if __name__ == "__main__":  # rebuild in place while developing: build.py [ISA ...]
    for name in sys.argv[1:] or host_isas():
        compile_library(find_compiler() or ["c++"], ISA_FLAGS[name], SOURCES.parent / library_name(name))
