# Loss and perplexity on held-out data:  tune run evaluate model=runs/finetune-1 dataset.source=test.jsonl
recipe: evaluate

model: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name, a model or adapter folder, or a .gguf file
device: auto
dtype: auto

dataset:
  source: sample_val  # bundled and synthetic; or a file, a folder, a glob or a hub name
reference: null  # a second model, for the KL divergence from it and the top-1 agreement with it
