"""A model behind OpenAI's API. docs/serve.md describes it."""

from lowprec.serving.server import Server

__all__ = ["Server"]
