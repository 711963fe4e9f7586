# Learn from a reward on the model's own answers:  tune run finetune --config grpo grpo.reward=my.py:score
recipe: finetune

model: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name, a model folder or a .gguf file
device: auto
dtype: auto

dataset:
  source: sample_prompts  # bundled and synthetic; or a file, a folder, a glob or a hub name
val_fraction: 0.0  # or set dataset_val.source

grpo:
  reward: f1  # or exact_match, json, number, tool_call, FILE.py:FUNCTION
  group_size: 8  # answers to each prompt
  beta: 0.0  # above 0 keeps the model near where it began, and holds a second one
  generation:
    max_new_tokens: 64  # raise it for answers that reason
    temperature: 1.0

batch_size: 2  # prompts
clip_grad_norm: 1.0
optimizer:
  lr: 3e-4  # with lora=null, try 1e-5
lr_scheduler:
  name: constant
lora:
  rank: 8
