"""Load one compiled kernel library and call into it."""

import ctypes
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lowprec.kernels.threads import load


class Addresses:
    """Tensors that pass as an array of pointers."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self.tensors = list(tensors)
        self._array = (ctypes.c_int64 * len(tensors))(*(0 if x is None else x.data_ptr() for x in tensors))

    def data_ptr(self) -> int:
        return ctypes.addressof(self._array)


Argument = Tensor | Addresses | torch.dtype | int | float | None

# The Type and Status enums of src/dtypes.h and src/runtime.h.
DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}
_OUT_OF_MEMORY = 1

_NUMBERS, _CODED = {int, float, bool}, {torch.dtype, type(None)}
_CODES: dict[Any, int] = DTYPE_CODES | {None: 0}


def _torch_function(name: str) -> int | None:
    file = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    return ctypes.cast(ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / file))[name], ctypes.c_void_p).value


class Library:
    def __init__(self, name: str, path: Path, vnni: bool = False) -> None:
        self.name, self.has_dot_products = name, vnni
        self._handle = ctypes.CDLL(str(path))
        self._entries: dict[str, Any] = {}
        self.call("init", _torch_function("torch_parallel_for"), _torch_function("torch_get_num_threads"), vnni)

    def entry(self, function: str, arguments: Sequence[Argument]) -> Any:
        """The first call fixes which arguments are doubles."""
        if function not in self._entries:
            kinds = [ctypes.c_double if type(x) is float else ctypes.c_int64 for x in arguments]
            self._entries[function] = ctypes.CFUNCTYPE(ctypes.c_int, *kinds)((f"lowprec_{function}", self._handle))
        return self._entries[function]

    def call(self, function: str, *arguments: Argument) -> None:
        """A tensor passes its address, None a null pointer, an int an i64 and a float a double. Nothing is checked."""
        load.adjust()
        entry = self.entry(function, arguments)
        given: Any = arguments
        status = entry(*[x if type(x) in _NUMBERS else _CODES[x] if type(x) in _CODED else x.data_ptr() for x in given])
        if status == _OUT_OF_MEMORY:
            raise MemoryError(f"No memory is left for the work space of the {function} kernel")
        if status:
            raise ValueError(f"The {function} kernel was given a format or an instruction that it does not know")
