"""Export a model as a GGUF file, with a Modelfile for Ollama."""

from pathlib import Path

from lowprec.gguf import modelfile
from lowprec.gguf.modelfile import ollama_command
from lowprec.gguf.write import check_exportable, write_gguf
from lowprec.models.source import ModelSource
from lowprec.models.stops import stop_tokens

__all__ = ["check_exportable", "ollama_command", "write_gguf", "write_modelfile"]


def write_modelfile(folder: Path, source: ModelSource, system: str | None = None) -> Path:
    """Write `Modelfile` for the `model.gguf` in `folder`, with the chat template, stop tokens and `system` prompt."""
    stops = stop_tokens(source.tokenizer, source.generation_config)
    return modelfile.write_modelfile(folder, source.tokenizer, stops, system)
