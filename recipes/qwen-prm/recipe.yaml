# A two-class PRM in the style of Qwen2.5-Math-7B-PRM800K.
# A setting marked "ours" is not given by the sources that we could read, and is not tuned.
model:
  name_or_path: Qwen/Qwen2.5-Math-7B-Instruct  # ours

prm:
  head: classifier
  template: qwen
  aggregate: product

data:
  train: tasksource/PRM800K  # OpenAI's raw files, phases 1 and 2, with no need for Git LFS
  eval: tasksource/PRM800K  # its test split
  neutral: positive
  # Ours: traces too long for the model or the memory are cut at a step and counted.

packing:
  max_tokens: 2048

train:
  output_dir: runs/qwen-prm
  packs_per_step: 32  # ours
  num_train_epochs: 1  # ours
  learning_rate: 2e-6  # ours
  lr_scheduler_type: cosine  # ours
  warmup_steps: 0.05  # ours: a share of the run
  activation_checkpointing: true
  save_steps: 200
  save_total_limit: 2
