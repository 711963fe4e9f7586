"""Q5_1: an fp16 scale and offset, then 32 codes of five bits. Their top bits come first."""

from lowprec.formats.base import Field
from lowprec.formats.offsets import WithOffset


class Q5_1(WithOffset):
    name = "q5_1"
    ggml_type = 7
    block_bytes = 24
    fields = (Field(start=8, bits=4, run=16), Field(start=4, bits=1, run=1))
    code_range = (0, 31)
