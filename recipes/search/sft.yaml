# A tiny random Llama learns the quickstart's task. run.sh takes the first checkpoint that solves 45% of the problems.
model:
  name_or_path: demo:tiny

data:
  train: demo:arithmetic

train:
  output_dir: runs/search-sft
  rows_per_step: 16
  rows_per_pass: 16
  num_train_epochs: 3
  learning_rate: 1e-3
  warmup_steps: 20
  save_strategy: steps
  save_steps: 25
  save_total_limit: 12
