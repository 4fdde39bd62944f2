# Math-Shepherd: a language model says + or - at each ки, trained on labels from rollouts.
# A setting marked "ours" is not given by the sources that we could read, and is not tuned.
model:
  name_or_path: mistralai/Mistral-7B-v0.1

prm:
  head: label_token
  loss: cross_entropy
  label_tokens: {correct: "+", wrong: "-"}
  template: {prefix: "{problem} ", step: "Step {n}: {step}", marker: " ки", separator: "\n"}
  aggregate: min  # ours

data:
  train: peiyi9979/Math-Shepherd
  eval_fraction: 0.01  # ours
  on_invalid: skip  # a few rows are irregular; each that cannot be read is named and counted
  # Ours: traces too long for the model or the memory are cut at a step and counted.

packing:
  max_tokens: 2048

train:
  output_dir: runs/math-shepherd
  packs_per_step: 16  # ours
  num_train_epochs: 1  # ours
  learning_rate: 1e-6  # ours
  lr_scheduler_type: cosine  # ours
  warmup_steps: 0.05  # ours: a share of the run
  activation_checkpointing: true
  save_steps: 200
  save_total_limit: 2
