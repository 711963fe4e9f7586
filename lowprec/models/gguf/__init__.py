"""Write and read the single-file format that llama.cpp and Ollama run."""

from lowprec.models.gguf.modelfile import ollama_command, write_modelfile
from lowprec.models.gguf.write import check_exportable, write_gguf

__all__ = ["check_exportable", "ollama_command", "write_gguf", "write_modelfile"]
