# Prefer chosen answers to rejected ones:  tune run finetune --config dpo dataset.source=pairs.jsonl
recipe: finetune

model: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name, a model folder or a .gguf file
device: auto
dtype: auto

dataset:
  source: sample_pairs  # bundled and synthetic; or a file, a folder, a glob or a hub name
val_fraction: 0.0  # or set dataset_val.source

dpo:
  beta: 0.1  # the higher, the closer the model stays to where it began
  sft_weight: 0.0  # also learn the chosen answers themselves

batch_size: 4  # pairs
clip_grad_norm: 1.0
optimizer:
  lr: 1e-4  # with lora=null, try 2e-6
lora:
  rank: 8
