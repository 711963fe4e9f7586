"""Generate text from a causal language model."""
