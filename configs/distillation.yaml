# Learn a larger model's predictions:  tune run finetune --config distillation distillation.teacher=MODEL
recipe: finetune

model: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name, a model folder or a .gguf file
device: auto
dtype: auto

dataset:
  source: sample  # bundled and synthetic; or a file, a folder, a glob or a hub name
val_fraction: 0.0  # or set dataset_val.source

distillation:
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct  # of the same vocabulary; best when fine-tuned on this data first
  ratio: 0.5  # the teacher's share of the loss
  temperature: 1.0

batch_size: 4
optimizer:
  lr: 5e-5
