# One round's retraining: the last PRM goes on with all the samples labelled so far. run.sh names the model and the folder.
model:
  name_or_path: runs/quickstart

data:
  train: runs/active-learning-data/labelled-*.jsonl
  eval_fraction: 0.05

packing:
  max_tokens: 512

train:
  output_dir: runs/active-learning
  packs_per_step: 1
  num_train_epochs: 6
  learning_rate: 1e-3
  warmup_steps: 20
  save_strategy: "no"
