# SmolLM2-135M-Instruct learns to spot a wrong number. README.md has the command that makes the data.
# The batch and the schedule are left to follow from the data and the model.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: data/wrong-numbers.jsonl
  eval_fraction: 0.05

train:
  output_dir: runs/laptop
