# HGS-PRM, first stage: LLaMA-7B learns to write MATH solutions.
# A setting marked "ours" is not given by the sources that we could read, and is not tuned.
model:
  name_or_path: huggyllama/llama-7b

data:
  train:
    - {path: EleutherAI/hendrycks_math, subset: algebra}
    - {path: EleutherAI/hendrycks_math, subset: counting_and_probability}
    - {path: EleutherAI/hendrycks_math, subset: geometry}
    - {path: EleutherAI/hendrycks_math, subset: intermediate_algebra}
    - {path: EleutherAI/hendrycks_math, subset: number_theory}
    - {path: EleutherAI/hendrycks_math, subset: prealgebra}
    - {path: EleutherAI/hendrycks_math, subset: precalculus}
  eval_fraction: 0.02  # ours

train:
  output_dir: runs/hgs-sft
  rows_per_step: 128  # ours
  num_train_epochs: 3  # ours
  learning_rate: 2e-5  # ours
  lr_scheduler_type: cosine  # ours
  warmup_steps: 0.03  # ours: a share of the run
  activation_checkpointing: true
  save_steps: 50
  save_total_limit: 2
