# A tiny random Llama learns from the labels of `prmtrain label isabelle`. README.md has the commands that make them.
model:
  name_or_path: demo:tiny

data:
  train: runs/label-isabelle-data/train.jsonl
  eval: runs/label-isabelle-data/test.jsonl

packing:
  max_tokens: 512

train:
  output_dir: runs/label-isabelle
  packs_per_step: 1
  num_train_epochs: 2
  learning_rate: 1e-3
  warmup_steps: 50
  save_strategy: "no"
