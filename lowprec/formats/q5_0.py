"""Q5_0: an fp16 scale, then 32 codes of five bits for the levels -16 to 15. Their top bits come first."""

from lowprec.formats.base import Field, Format


class Q5_0(Format):
    name = "q5_0"
    ggml_type = 6
    block_bytes = 22
    fields = (Field(start=6, bits=4, run=16), Field(start=2, bits=1, run=1))
    zero = 16
    code_range = (0, 31)
    peaks = (-16,)
    # Either end of the levels, and a little short of and beyond it.
    more_peaks = (-14.5, -15.0, -15.3, -15.6, -15.8, -16.0, -16.2, -16.4, -16.7, -17.0, 14.7, 15.0, 15.3, 15.7)
