# The outcome-supervised baseline of Lightman et al.: one label for a whole solution.
# A setting marked "ours" is not given by the sources that we could read, and is not tuned.
model:
  name_or_path: Qwen/Qwen2.5-Math-7B  # ours: the paper tunes GPT-4

prm:
  head: label_token  # ours, as in lightman-prm
  loss: full_vocabulary  # ours
  template: plain  # ours
  aggregate: last

data:
  train: tasksource/PRM800K  # OpenAI's raw files, phases 1 and 2, with no need for Git LFS
  eval: tasksource/PRM800K  # its test split
  outcome_only: true
  # Ours: traces too long for the model or the memory are cut at a step and counted.

packing:
  max_tokens: 2048

train:
  output_dir: runs/lightman-orm
  packs_per_step: 32  # ours
  num_train_epochs: 1  # ours
  learning_rate: 2e-6  # ours
  lr_scheduler_type: cosine  # ours
  warmup_steps: 0.05  # ours: a share of the run
  activation_checkpointing: true
  save_steps: 200
  save_total_limit: 2
