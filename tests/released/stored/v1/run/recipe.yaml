# The resolved recipe of this run, written by prmtrain.
format_version: 1
model:
  name_or_path: base
  revision: null
  trust_remote_code: false
  dtype: null
  attn_implementation: null
  dropout: false
prm:
  head: classifier
  loss: cross_entropy
  template: plain
  marker: null
  label_tokens: null
  class_weights:
    wrong: 1.0
    correct: 1.0
    neutral: 1.0
  score_neutral_as: positive
  aggregate: min
data:
  train:
  - path: rows.jsonl
    weight: 1.0
    format: null
    split: null
    subset: null
    data_files: null
    revision: null
  eval: []
  eval_fraction: 0.0
  seed: 0
  neutral: positive
  last_step_only: false
  balance_last_step: false
  outcome_only: false
  max_length: 1024
  on_overlong: cut
  on_invalid: error
  prm800k:
    quality_control: drop
    screening: drop
    bad_problem: drop
    give_up: keep
    flagged: keep
    unrated_tail: drop
packing:
  layout: null
  max_tokens: 40
train:
  output_dir: run
  packs_per_step: 3
  learning_rate: 0.01
  num_train_epochs: 1.0
  max_steps: 9
  seed: 42
  resume: false
  save_steps: 5
