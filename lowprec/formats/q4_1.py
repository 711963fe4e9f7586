"""Q4_1: an fp16 scale and offset, then 32 codes of four bits."""

from lowprec.formats.base import Field
from lowprec.formats.offsets import WithOffset


class Q4_1(WithOffset):
    name = "q4_1"
    ggml_type = 3
    block_bytes = 20
    fields = (Field(start=4, bits=4, run=16),)
    code_range = (0, 15)
