"""Quantize a whole model, and measure what that cost."""

from lowprec.compression.quality import compare
from lowprec.compression.quantizer import QuantizerConfig, peak_memory, quantized_weights
from lowprec.compression.windows import calibration_windows, measuring_windows, overlap

__all__ = [
    "QuantizerConfig",
    "calibration_windows",
    "compare",
    "measuring_windows",
    "overlap",
    "peak_memory",
    "quantized_weights",
]
