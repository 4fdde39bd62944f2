# One round's retraining: the last PRM goes on with the samples labelled so far. run.sh names the model and the folder.
model:
  name_or_path: runs/quickstart

data:
  # The picks are mostly wrong, so a PRM that sees nothing else learns to reject right steps.
  train: [runs/active-learning-data/labelled-*.jsonl, demo:arithmetic]
  eval_fraction: 0.05

packing:
  max_tokens: 512

train:
  output_dir: runs/active-learning
  packs_per_step: 1
  num_train_epochs: 3
  learning_rate: 1e-3
  warmup_steps: 20
  save_strategy: "no"
