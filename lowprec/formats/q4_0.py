"""Q4_0: an fp16 scale, then 32 codes of four bits for the levels -8 to 7."""

from lowprec.formats.base import Field, Format


class Q4_0(Format):
    name = "q4_0"
    ggml_type = 2
    block_bytes = 18
    fields = (Field(start=2, bits=4, run=16),)
    zero = 8
    code_range = (0, 15)
    peaks = (-8,)
    # Either end of the levels, and a little short of and beyond it.
    more_peaks = (-7.0, -7.3, -7.6, -7.8, -8.0, -8.2, -8.4, -8.7, -9.0, -9.5, 6.7, 7.0, 7.3, 7.7)
