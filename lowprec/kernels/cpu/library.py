"""Load one compiled kernel library and call into it."""

import ctypes
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor


class Addresses:
    """Tensors that pass as an array of pointers."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self.tensors = list(tensors)
        self.array = (ctypes.c_int64 * len(tensors))(*(0 if x is None else x.data_ptr() for x in tensors))


Argument = Tensor | Addresses | torch.dtype | int | float | None

# The Type enum of src/dtypes.h.
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
FORMAT_CODES = {"q8_0": 3, "q4_0": 4, "iq4_nl": 5}


def _marshal(argument: Argument) -> ctypes.c_int64 | ctypes.c_double:
    if isinstance(argument, Tensor):
        return ctypes.c_int64(argument.data_ptr())
    if isinstance(argument, float):
        return ctypes.c_double(argument)
    if isinstance(argument, Addresses):
        return ctypes.c_int64(ctypes.addressof(argument.array))
    return ctypes.c_int64(DTYPE_CODES[argument] if isinstance(argument, torch.dtype) else argument or 0)


def _torch_function(name: str) -> int | None:
    file = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    return ctypes.cast(ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / file))[name], ctypes.c_void_p).value


class Library:
    def __init__(self, name: str, path: Path, vnni: bool = False) -> None:
        self.name = name
        self._handle = ctypes.CDLL(str(path))
        self.call("init", _torch_function("torch_parallel_for"), _torch_function("torch_get_num_threads"), vnni)

    def call(self, function: str, *arguments: Argument) -> None:
        """A tensor passes its address, None a null pointer, an int an i64 and a float a double. Nothing is checked."""
        if getattr(self._handle, f"lowprec_{function}")(*map(_marshal, arguments)):
            raise MemoryError(f"No memory is left for the work space of the {function} kernel")
