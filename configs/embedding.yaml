# Tune an embedder for search:  tune run finetune --config embedding dataset.source=questions.csv
recipe: finetune

model: sentence-transformers/all-MiniLM-L6-v2  # any encoder: a hub name or a folder
device: auto
dtype: auto

dataset:
  source: sample_search  # bundled and synthetic; or your own queries and documents
val_fraction: null  # a tenth of the queries, unless dataset_val.source is set

contrastive:
  temperature: 0.05

metric: [ndcg, recall, mrr]
keep_best: true  # so a run that harms the model gives the model that it began with

epochs: 1
batch_size: 64  # the other pairs of a step are each query's negatives
clip_grad_norm: 1.0
optimizer:
  lr: 5e-5
lr_scheduler:
  name: linear
