# A table back, with an answer for each row:  tune run predict model=runs/quantize-1 dataset.source=new.xlsx
recipe: predict

# A fine-tune or its GGUF. With no training, an embedder or a causal LM picks among `choices`.
model: sentence-transformers/all-MiniLM-L6-v2
device: auto
dtype: auto

dataset:
  source: sample_task  # bundled and synthetic; or a table, a workbook, JSON or a text file
choices: null  # the labels' names, such as [billing, fraud], for a model that has none
