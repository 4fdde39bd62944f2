# A tiny random Llama learns to tell MBPP's lines from their mutants. The README has the command that makes the data.
model:
  name_or_path: demo:tiny

data:
  train: runs/label-code-data/train.jsonl
  eval_fraction: 0.2  # whole problems
  neutral: ignore

packing:
  max_tokens: 2048

train:
  output_dir: runs/label-code
  packs_per_step: 1
  num_train_epochs: 1
  learning_rate: 1e-3
  warmup_steps: 10
  save_strategy: "no"
