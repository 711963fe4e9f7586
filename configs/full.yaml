# Train every weight:  tune run finetune dataset.source=my.jsonl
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
  lr: 5e-5
lr_scheduler:
  name: cosine
  num_warmup_steps: 0

# For less memory: optimizer.state_bits=8 enable_activation_checkpointing=true optimizer_in_bwd=true
