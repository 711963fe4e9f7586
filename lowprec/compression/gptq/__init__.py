"""GPTQ through a whole model, a layer at a time: for a GGUF file, or for a QLoRA base."""
