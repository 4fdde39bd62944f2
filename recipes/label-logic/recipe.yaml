# A tiny random Llama learns from the labels of `prmtrain label logic`. README.md has the commands that make them.
model:
  name_or_path: demo:tiny

data:
  train: runs/label-logic-data/train.jsonl
  eval: runs/label-logic-data/test.jsonl

packing:
  max_tokens: 1024

train:
  output_dir: runs/label-logic
  packs_per_step: 1
  num_train_epochs: 3
  learning_rate: 1e-3
  warmup_steps: 50
  save_strategy: "no"
