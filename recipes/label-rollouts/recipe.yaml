# A tiny random Llama learns from rollouts alone. The README has the commands that make the data.
model:
  name_or_path: demo:tiny

data:
  train: runs/label-rollouts-data/train.jsonl
  eval: runs/label-rollouts-data/test.jsonl

packing:
  max_tokens: 512

train:
  output_dir: runs/label-rollouts
  packs_per_step: 1
  num_train_epochs: 8
  learning_rate: 1e-3
  warmup_steps: 50
  save_strategy: "no"
