"""llama.cpp's importance matrix, which is each input's sum of squares, for exactly the windows that we calibrate on.

llama-imatrix gives the same numbers, but its portable builds take hours over a model of a billion weights.
"""

import gguf
import numpy as np
import torch

from lowprec.compression.gptq.layerwise import Layerwise
from lowprec.kernels.close_products import CloseProducts


def write_importance(path, source, windows):
    model, sums = Layerwise(source, windows, torch.device("cpu")), {}

    def add(key, inputs):
        sums[key] = sums.get(key, 0) + inputs.flatten(0, -2).square().sum(0)

    for index in range(len(model)):
        with model.layer(index) as modules, CloseProducts():
            for name, module in modules.items():
                if matrix := source.layout.matrices.get(f"{name}.weight"):
                    module.register_forward_pre_hook(lambda _, args, key=matrix.key: add(key, args[0]))
            model.advance(index)
    writer = gguf.GGUFWriter(path, "imatrix")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["calibration"])
    writer.add_uint32("imatrix.chunk_count", len(windows))
    writer.add_uint32("imatrix.chunk_size", windows.shape[1])
    for key, squares in sums.items():
        writer.add_tensor(f"{key}.in_sum2", squares.numpy())
        writer.add_tensor(f"{key}.counts", np.array([windows.numel()], np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
