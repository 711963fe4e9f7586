# Answer over OpenAI's API:  tune run serve model=runs/quantize-1
recipe: serve

model: HuggingFaceTB/SmolLM2-135M-Instruct  # a hub name, a model or adapter folder, or a .gguf file
device: auto
dtype: auto

host: 127.0.0.1  # only this machine; 0.0.0.0 lets others in
port: 8000  # 0 picks a free one
api_key: null  # ${oc.env:MY_KEY} keeps it off the command line; beyond loopback, null makes one
batch_size: 16  # answers written at once

# For requests that do not say. Any key of `generate` that shapes an answer may go here, such as choices: [labels].
max_new_tokens: null  # 1024, or more if the model needs it
temperature: null  # as the model was trained; usually 0
