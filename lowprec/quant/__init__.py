"""Quantized matrices, and rounding plain tensors to them."""

from lowprec.formats import parse_format
from lowprec.quant.blocks import Blocks, dequantize
from lowprec.quant.rtn import quantize

__all__ = ["Blocks", "dequantize", "parse_format", "quantize"]
