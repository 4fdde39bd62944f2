# SmolLM2-135M-Instruct on PRM800K's phase 1 test file: a real model and real labels, at the default settings.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: data/phase1_test.stepwise-critic.parquet
  eval_fraction: 0.15

train:
  output_dir: runs/smollm2-prm800k
  save_strategy: "no"
