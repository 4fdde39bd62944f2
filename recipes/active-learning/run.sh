#!/usr/bin/env bash
# Sample, select, label and retrain: run.sh [ROUNDS]. Everything goes into runs/ in the current folder.
set -euo pipefail
here=$(dirname "$0")
data=runs/active-learning-data
policy=(--policy runs/active-learning-policy --max-tokens 40 --concurrency 256)

measure() {
  prmtrain search demo:arithmetic --split search --model "$model" "${policy[@]}" \
    --method greedy,best-of-n --output "$data/results-$1.jsonl"
}

prmtrain sft search train.output_dir=runs/active-learning-policy train.save_strategy=no
prmtrain train quickstart train.learning_rate=1e-3 train.output_dir=runs/active-learning-0  # leaves room to improve
model=runs/active-learning-0
measure 0

for round in $(seq "${1:-2}"); do
  prmtrain search demo:arithmetic --split train --model "$model" "${policy[@]}" --seed "$round" \
    --method best-of-n --samples 6 --output "$data/best-$round.jsonl" --samples-output "$data/samples-$round.jsonl"
  prmtrain select "$data/samples-$round.jsonl" --overall 1500 --output "$data/picked-$round.jsonl"
  prmtrain label rollouts "$data/picked-$round.jsonl" "${policy[@]}" --search binary --rollouts 4 \
    --output "$data/labelled-$round.jsonl"
  prmtrain train "$here/recipe.yaml" model.name_or_path="$model" "train.output_dir=runs/active-learning-$round"
  model=runs/active-learning-$round
  measure "$round"
done
