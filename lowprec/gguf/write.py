"""Write a GGUF file a tensor at a time."""

from collections.abc import Callable, Iterable
from typing import BinaryIO

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from lowprec.architectures.base import Shapes, Values
from lowprec.gguf.container import ALIGNMENT, TensorInfo, pack_header

# A file's metadata, given its tensors. Only numbers may depend on them, so that the header's length does not.
Describe = Callable[[dict[str, TensorInfo]], Values]


def header_bytes(describe: Describe, shapes: Shapes) -> int:
    placeholders = {key: TensorInfo(shape, GGMLQuantizationType.F32, 0) for key, shape in shapes.items()}
    return len(pack_header(describe(placeholders), placeholders))


def stored_bytes(shape: tuple[int, ...], format: str) -> int:
    """Of a tensor, with its padding."""
    size = TensorInfo(shape, GGMLQuantizationType[format.upper()], 0).nbytes
    return size + -size % ALIGNMENT


def write_file(
    file: BinaryIO, describe: Describe, shapes: Shapes, tensors: Iterable[tuple[str, str, Tensor]]
) -> dict[str, TensorInfo]:
    """Write each of `shapes`, which `tensors` gives in any order as its name, its format, and its values or bytes."""
    # The header goes in last, when the formats are known. Until then the file does not even start like a GGUF.
    start = file.seek(header_bytes(describe, shapes))
    written: dict[str, TensorInfo] = {}
    for key, format, data in tensors:
        written[key] = info = TensorInfo(shapes[key], GGMLQuantizationType[format.upper()], file.tell() - start)
        file.write(data.cpu().contiguous().view(torch.uint8).numpy().data)
        file.write(bytes(-info.nbytes % ALIGNMENT))
    file.seek(0)
    file.write(pack_header(describe(written), written))
    return written
