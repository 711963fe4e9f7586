"""Q5_K: Q4_K with a fifth bit for each code. Those bits come before the others."""

from lowprec.formats.base import Field
from lowprec.formats.q4_k import Q4_K


class Q5_K(Q4_K):
    name = "q5_k"
    ggml_type = 13
    block_bytes = 176
    fields = (Field(start=48, bits=4, run=32), Field(start=16, bits=1, run=32))
    narrower = "q5_1"
    code_range = (0, 31)
