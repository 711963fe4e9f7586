"""Write a GGUF file a tensor at a time."""

from collections.abc import Iterable
from typing import BinaryIO

import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from lowprec.architectures.base import Shapes, Values
from lowprec.gguf.container import ALIGNMENT, TensorInfo, pack_header


def write_file(
    file: BinaryIO, metadata: Values, shapes: Shapes, tensors: Iterable[tuple[str, str, Tensor]]
) -> dict[str, TensorInfo]:
    """Write each of `shapes`, which `tensors` gives in any order as its name, its format, and its values or bytes."""
    # The header goes in last, when the formats are known. Until then the file does not even start like a GGUF.
    placeholders = {key: TensorInfo(shape, GGMLQuantizationType.F32, 0) for key, shape in shapes.items()}
    start = file.seek(len(pack_header(metadata, placeholders)))
    written: dict[str, TensorInfo] = {}
    for key, format, data in tensors:
        written[key] = info = TensorInfo(shapes[key], GGMLQuantizationType[format.upper()], file.tell() - start)
        file.write(data.cpu().contiguous().view(torch.uint8).numpy().data)
        file.write(bytes(-info.nbytes % ALIGNMENT))
    file.seek(0)
    file.write(pack_header(metadata, written))
    return written
