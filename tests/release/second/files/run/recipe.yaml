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
threads: null
distillation: null
dpo: null
grpo: null
metric:
- exact_match
generation: null
epochs: 4
max_steps: 4
max_steps_per_epoch: null
batch_size: 8
gradient_accumulation_steps: 1
max_tokens_per_pass: null
share_prefixes: true
shuffle: true
clip_grad_norm: 1.0
optimizer:
  lr: 0.01
  betas: null
  eps: null
  weight_decay: null
  rounding: null
  state_bits: null
  "_component_": null
embedding_optimizer: null
lr_scheduler:
  name: linear
  num_warmup_steps: 0
lora: null
save_adapter_weights_only: false
qat: null
enable_activation_checkpointing: false
optimizer_in_bwd: false
compile: false
save_every_n_steps: 2
save_every_n_minutes: 15.0
keep_last_n_checkpoints: 2
resume_from_checkpoint: false
run_val_every_n_steps: null
log_every_n_steps: 1
metric_logger: null
distributed:
  strategy: ddp
  wire_dtype: null
keep_best: true
patience: 2
dataset:
  source: tickets.jsonl
  name: null
  split: null
  revision: null
  column_map:
    output: team
  template:
    input: 'Ticket: {text}'
    output: null
  system: Name the team.
  max_seq_len: null
  max_examples: null
  train_on_input: false
  template_args: null
dataset_val: null
val_fraction: 0.25
