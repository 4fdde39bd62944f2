# The resolved recipe of this run, written by prmtrain.
format_version: 1
model:
  name_or_path: base
  revision: null
  trust_remote_code: false
  layers: null
  dtype: null
  attn_implementation: null
  dropout: false
  load_in_4bit: null
lora:
  r: null
  alpha: null
  dropout: 0.0
  target_modules:
  - all-linear
  modules_to_save: []
  use_rslora: false
prm:
  head: label_token
  loss: cross_entropy
  template: plain
  marker: null
  label_tokens:
    wrong: incorrect
    correct: correct
    neutral: neutral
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
    columns: null
    step_separator: null
    zero_means: null
  eval: []
  eval_fraction: 0.0
  seed: 0
  max_length: 1024
  on_invalid: error
  neutral: positive
  last_step_only: false
  balance_last_step: false
  outcome_only: false
  on_overlong: cut
  prm800k:
    quality_control: drop
    screening: drop
    bad_problem: drop
    give_up: keep
    flagged: keep
    unrated_tail: drop
  cache: true
packing:
  layout: null
  max_tokens: 64
  branch_tokens: null
  kernel: auto
train:
  output_dir: run
  learning_rate: 0.01
  num_train_epochs: 1.0
  max_steps: 4
  seed: 42
  resume: false
  early_stopping_patience: null
  early_stopping_threshold: 0.0
  labels_per_step: null
  packs_per_step: 1
  packs_per_pass: null
  head_warmup_steps: 0
  save_steps: 2
  warmup_steps: 0
