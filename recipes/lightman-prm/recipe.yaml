# Lightman et al., "Let's Verify Step by Step": three rating tokens, and the product of the steps.
# A setting marked "ours" is not given by the sources that we could read, and is not tuned.
model:
  name_or_path: Qwen/Qwen2.5-Math-7B  # ours: the paper tunes GPT-4

prm:
  head: label_token
  loss: full_vocabulary  # plain language-model training
  label_tokens: {wrong: incorrect, correct: correct, neutral: neutral}  # ours
  template: plain  # ours
  score_neutral_as: positive
  aggregate: product

data:
  train: tasksource/PRM800K  # OpenAI's raw files, phases 1 and 2, with no need for Git LFS
  eval: tasksource/PRM800K  # its test split
  neutral: class
  # Ours: traces too long for the model or the memory are cut at a step and counted.

packing:
  max_tokens: 2048

train:
  output_dir: runs/lightman-prm
  packs_per_step: 32  # ours
  num_train_epochs: 2
  learning_rate: 2e-6  # ours: the paper says only that it must be low
  lr_scheduler_type: cosine  # ours
  warmup_steps: 0.05  # ours: a share of the run
  activation_checkpointing: true
  save_steps: 200
  save_total_limit: 2
