# Short answers that can be checked, such as labels or JSON:  tune run finetune --config task dataset.source=my.csv
recipe: finetune

model: auto  # an encoder for labels, else SmolLM2-135M-Instruct; or a hub name, a model folder or a .gguf file
device: auto
dtype: auto

dataset:
  source: sample_task  # bundled and synthetic; or a file, a folder, a glob or a hub name
val_fraction: null  # a tenth, unless dataset_val.source is set or an encoder is cross-validated

metric: exact_match  # or json, number, tool_call, FILE.py:FUNCTION
keep_best: true
patience: 2  # validations, one after each epoch

epochs: 4  # at most
batch_size: 8
clip_grad_norm: 1.0
optimizer:
  lr: 3e-4  # a larger model may want less
lr_scheduler:
  name: linear
  num_warmup_steps: 10

for_encoder:  # in place of the keys above, where the model is an encoder; the command line still comes first
  metric: null  # exact_match, or micro_f1 for several labels a row
  keep_best: false
  patience: null
  epochs: 4
  batch_size: 32
  clip_grad_norm: null
  optimizer:
    lr: 1e-4
  lr_scheduler:
    num_warmup_steps: 0
