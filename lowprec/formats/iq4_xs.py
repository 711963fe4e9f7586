"""IQ4_XS: an fp16 factor; a six-bit multiple of it for each of 8 groups, top bits first; 256 of IQ4_NL's codes."""

from lowprec.formats.base import Field
from lowprec.formats.iq4_nl import IQ4_NL
from lowprec.formats.nested import Nested


class IQ4_XS(Nested, IQ4_NL):
    name = "iq4_xs"
    ggml_type = 23
    block_bytes = 136
    fields = (Field(start=8, bits=4, run=16),)
    narrower = "iq4_nl"
    multiple_fields = (Field(start=4, bits=4, run=1), Field(start=2, bits=2, run=1))
    multiple_zero = 32
    multiple_range = (-32, 31)
