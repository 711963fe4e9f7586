# Train through a 4-bit grid, and end in that GGUF:  tune run finetune --config qat dataset.source=my.jsonl
recipe: finetune

model: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name, a model folder or a .gguf file
device: auto
dtype: auto

dataset:
  source: sample  # bundled and synthetic; or a file, a folder, a glob or a hub name
val_fraction: 0.0  # or set dataset_val.source

epochs: null  # one, or as many as max_steps takes
max_steps: null
batch_size: 4
optimizer:
  lr: 1e-4

qat:
  format: q4_0  # or iq4_nl, q8_0
