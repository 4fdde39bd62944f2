# A tiny random Llama learns to rate actions in generated problems. The README has the commands that make the data.
model:
  name_or_path: demo:tiny

prm:
  head: scalar

data:
  train: runs/label-planning-data/train.jsonl

packing:
  max_tokens: 2048

train:
  output_dir: runs/label-planning
  packs_per_step: 1
  num_train_epochs: 3
  learning_rate: 1e-3
  warmup_steps: 30
  save_strategy: "no"
