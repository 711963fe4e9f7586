"""Quantize a whole model, and measure what that cost."""
