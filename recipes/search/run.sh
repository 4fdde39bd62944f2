#!/usr/bin/env bash
# Tune a policy, train a PRM on its mistakes, and search. Everything goes into runs/ in the current folder.
set -euo pipefail
here=$(dirname "$0")
data=runs/search-data
how=(--max-tokens 40 --concurrency 256)

prmtrain sft "$here/sft.yaml"
# How soon it learns differs between machines, so the checkpoints are tried in turn.
for checkpoint in runs/search-sft/checkpoint-*; do
  ln -sfn "${checkpoint#runs/}" runs/search-policy
  prmtrain search demo:arithmetic --split test --policy runs/search-policy --method single "${how[@]}" --output $data/try.jsonl
  [ "$(grep -c '"correct": true, "format_version"' $data/try.jsonl)" -lt 90 ] || break # of 200
done
how+=(--policy runs/search-policy)

prmtrain search demo:arithmetic --split train --method majority --samples 6 "${how[@]}" \
  --output $data/votes.jsonl --samples-output $data/samples.jsonl
python "$here/label.py" $data/samples.jsonl >$data/labelled.jsonl
prmtrain train "$here/recipe.yaml"

prmtrain search demo:arithmetic --split search --model runs/search "${how[@]}" \
  --method greedy,beam,best-of-n,majority --bandwidth 2,4,8 --samples 16 \
  --output $data/results.jsonl --report $data/report.html
