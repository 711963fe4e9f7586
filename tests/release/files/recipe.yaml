# lowprec config, format 1
recipe: finetune
model: model
adapter: null
device: cpu
dtype: auto
seed: 0
output_dir: null
overwrite: false
trust_remote_code: false
epochs: null
max_steps: 4
max_steps_per_epoch: null
batch_size: 4
gradient_accumulation_steps: 1
max_tokens_per_pass: null
shuffle: true
clip_grad_norm: null
optimizer:
  lr: 0.001
  betas: null
  eps: null
  weight_decay: null
  rounding: null
  state_bits: null
  "_component_": null
embedding_optimizer: null
lr_scheduler:
  name: cosine
  num_warmup_steps: 0
lora:
  rank: 4
  alpha: null
  dropout: 0.0
  targets: null
  base_format: null
save_adapter_weights_only: false
qat: null
enable_activation_checkpointing: false
optimizer_in_bwd: false
compile: false
save_every_n_steps: null
save_every_n_minutes: 15.0
keep_last_n_checkpoints: 2
resume_from_checkpoint: false
run_val_every_n_steps: null
log_every_n_steps: 1
metric_logger: null
distributed:
  strategy: ddp
  wire_dtype: null
dataset:
  source: train.jsonl
  name: null
  split: null
  revision: null
  column_map: null
  template: null
  system: null
  max_seq_len: null
  max_examples: null
  train_on_input: false
dataset_val: null
val_fraction: 0.0
