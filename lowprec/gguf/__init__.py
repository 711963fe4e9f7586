"""The single-file format that llama.cpp and Ollama run."""
