"""Take GPTQ through a whole model on some text, for a GGUF file or for a QLoRA base."""
