"""Q8_0: an fp16 scale, then 32 signed bytes."""

from torch import Tensor

from lowprec.formats.base import Field, Format


class Q8_0(Format):
    name = "q8_0"
    ggml_type = 8
    block_bytes = 34
    fields = (Field(start=2, bits=8, run=32),)
    code_range = (-127, 127)
    peaks = more_peaks = (127,)

    def largest(self, values: Tensor) -> Tensor:
        """Both sides are as long, so the scale is never negative."""
        return values.amax(-1, keepdim=True).maximum(-values.amin(-1, keepdim=True))
