"""LoRA adapters in PEFT's format, and merging one into a weight."""
