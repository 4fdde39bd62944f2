# The qwen-prm recipe as a LoRA adapter, for one GPU of 24 GB. No paper gives these settings, and they are not tuned.
model:
  name_or_path: Qwen/Qwen2.5-Math-7B-Instruct
  dtype: bfloat16  # of the frozen weights; the adapter and the head stay in fp32

lora:
  r: 16
  alpha: 32
  target_modules: all-linear

prm:
  head: classifier
  template: qwen
  aggregate: product

data:
  train: tasksource/PRM800K  # OpenAI's raw files, phases 1 and 2, with no need for Git LFS
  eval: tasksource/PRM800K  # its test split
  neutral: positive

packing:
  max_tokens: 2048

train:
  output_dir: runs/lora-7b
  packs_per_step: 8
  num_train_epochs: 1
  learning_rate: 1e-4
  lr_scheduler_type: cosine
  warmup_steps: 0.05  # a share of the run
  activation_checkpointing: true
  save_steps: 200
  save_total_limit: 2
