# Answer a prompt:  tune run generate prompt="How do bees make honey?"
recipe: generate

# A hub name, a model or adapter folder, an earlier run's output_dir, or a .gguf file.
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: auto
dtype: auto

prompt: Why is the sky blue?
system: null
chat: true  # false continues the prompt as plain text
prompts_file: null  # JSON Lines with "prompt", instead of the prompt above
interactive: false  # true chats on the terminal instead

# A null below is as the model was trained, or as the makers of a thinking model say.
max_new_tokens: null  # otherwise 256
temperature: null  # otherwise 0, which takes the likeliest token; try 0.7 for variety
top_k: null
top_p: null
