"""Conversations as a model's chat template writes them, and the marks in what the model writes back."""
