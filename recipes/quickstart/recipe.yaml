# A demonstration that needs no download: a tiny random Llama learns to check generated arithmetic.
model:
  name_or_path: demo:tiny

data:
  train: demo:arithmetic
  eval: demo:arithmetic  # its test split, which shares no problem with the training split

packing:
  max_tokens: 512

train:
  output_dir: runs/quickstart
  packs_per_step: 1
  num_train_epochs: 4
  learning_rate: 5e-4
  warmup_steps: 50
  save_strategy: "no"
