"""The ways to run a model a few tokens at a time."""
