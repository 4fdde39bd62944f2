# FoVer's Llama 3.1 8B PRM: formal logic and proofs, labelled by Z3 and Isabelle.
# A setting marked "ours" is not given by the sources that we could read, and is not tuned.
model:
  name_or_path: meta-llama/Llama-3.1-8B-Instruct

prm:
  head: label_token
  loss: full_vocabulary
  template: fover
  label_tokens: {correct: correct, wrong: incorrect}
  aggregate: min

data:
  train: ryokamoi/FoVer-FormalLogic-FormalProof-Llama-3.1-8B-LastStepBalanced-40k
  eval: {path: ryokamoi/FoVer-FormalLogic-Llama-3.1-8B, split: validation}  # ours
  last_step_only: true  # this set is balanced already; for a plain one, add balance_last_step
  max_length: 2048

packing:
  max_tokens: 2048

train:
  output_dir: runs/fover-llama
  packs_per_step: 8  # stands for the paper's 32 rows; see the README
  num_train_epochs: 1
  learning_rate: 5e-6  # the winner of the paper's sweep
  lr_scheduler_type: linear
  warmup_steps: 0.5  # half of the run
  activation_checkpointing: true  # ours
  save_steps: 200
  save_total_limit: 2
