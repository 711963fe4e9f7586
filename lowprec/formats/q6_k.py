"""Q6_K: 256 codes of six bits for the levels -32 to 31; a signed byte for each 16 of them; their fp16 factor."""

from lowprec.formats.base import Field
from lowprec.formats.nested import Nested


class Q6_K(Nested):
    name = "q6_k"
    ggml_type = 14
    block_bytes = 210
    fields = (Field(start=0, bits=4, run=64), Field(start=128, bits=2, run=32))
    group = 16
    factors = slice(208, 210)
    narrower = "q8_0"
    zero = 32
    code_range = (0, 63)
    multiple_fields = (Field(start=192, bits=8, run=16),)
    multiple_range = (-128, 127)
    peaks = (-32, -32.4, -31.6, -31.2, -30.8, -30.4)
    more_peaks = (*peaks, -32.8, -30.0, -29.5, -29.0, 31.3, 30.9)
