# Pisano and Navigli's regression PRM on PRM800K alone.
# A setting marked "ours" is not given by the sources that we could read, and is not tuned.
model:
  name_or_path: meta-llama/Llama-3.1-8B-Instruct

prm:
  head: scalar
  template: babelscape  # numbered steps, each followed by ки
  loss: squared_error  # ours: the checkpoints are called regression models

data:
  train: tasksource/PRM800K  # OpenAI's raw files, phases 1 and 2, with no need for Git LFS
  eval: tasksource/PRM800K  # its test split
  neutral: positive  # ours
  # Ours: traces too long for the model or the memory are cut at a step and counted.

packing:
  max_tokens: 2048

train:
  output_dir: runs/babelscape
  packs_per_step: 32  # ours
  num_train_epochs: 1  # ours
  learning_rate: 2e-6  # ours
  lr_scheduler_type: cosine  # ours
  warmup_steps: 0.05  # ours: a share of the run
  activation_checkpointing: true
  save_steps: 200
  save_total_limit: 2
