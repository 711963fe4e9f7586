"""Encoders: one packed forward pass, for training a transformers model and for running stored weights."""
