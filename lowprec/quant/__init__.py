"""Block formats and rounding onto them, on plain tensors."""

from lowprec.quant.blocks import Blocks, dequantize, parse_format
from lowprec.quant.rtn import quantize

__all__ = ["Blocks", "dequantize", "parse_format", "quantize"]
