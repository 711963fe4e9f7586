# LoRA on a 4-bit model, for the least memory:  tune run finetune --config qlora dataset.source=my.jsonl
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
  lr: 5e-4

lora:
  rank: 8
  alpha: null  # twice the rank
  dropout: 0.0
  targets: null  # all linear layers; or a list such as [q_proj, v_proj]
  base_format: iq4_nl  # or q4_0, q8_0; a .gguf model keeps its own blocks
  base_method: auto  # gptq where the family allows, in minutes; rtn starts at once, and keeps less of the gain
save_adapter_weights_only: false  # true skips the merged model
enable_activation_checkpointing: false  # true saves more memory, and costs time
