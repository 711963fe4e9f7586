# Write one GGUF file for llama.cpp and Ollama:  tune run quantize model=runs/finetune-1 quantizer.format=q4_0
recipe: quantize

# A hub name, a model or adapter folder, an earlier run's output_dir, or a .gguf file.
model: HuggingFaceTB/SmolLM2-135M-Instruct
device: auto
dtype: auto

quantizer:
  format: q8_0  # or q4_k_m, q5_k_m, q6_k, iq4_nl, q4_0, bf16, f16; max_size: 92MB chooses for each tensor
  method: null  # rtn takes seconds, gptq and distill minutes; null is gptq below 8 bits, else rtn

calibration: null  # text for gptq, as in calibration.source=my.jsonl; null has the model write its own
system: null  # a system prompt for Ollama's Modelfile
