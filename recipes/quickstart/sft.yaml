# A demonstration that needs no download: a tiny random Llama learns to write the right solutions of the quickstart's task.
model:
  name_or_path: demo:tiny

data:
  train: demo:arithmetic
  eval: demo:arithmetic

train:
  output_dir: runs/quickstart-sft
  rows_per_step: 16
  rows_per_pass: 16
  num_train_epochs: 3
  learning_rate: 3e-3
  warmup_steps: 20
  save_strategy: "no"
