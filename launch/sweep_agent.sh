#!/usr/bin/env bash
# Start one W&B agent on each GPU of this machine, for a sweep made with `wandb sweep FILE`.
#
#   launch/sweep_agent.sh ENTITY/PROJECT/SWEEP_ID [--count 5]
#
# GPUS lists each agent's devices: GPUS="0,1,2,3 4,5,6,7" starts two, for trials that run under `accelerate launch`.
set -euo pipefail
: "${1:?usage: sweep_agent.sh SWEEP_ID [OPTION ...]}"
gpus=${GPUS:-$(python -c '
import os, torch
print(*os.environ["CUDA_VISIBLE_DEVICES"].split(",") if "CUDA_VISIBLE_DEVICES" in os.environ else range(torch.cuda.device_count()))')}
[[ -n $gpus ]] || exec wandb agent --forward-signals "$@"

agents=()
for devices in $gpus; do
  CUDA_VISIBLE_DEVICES=$devices wandb agent --forward-signals "$@" &
  agents+=($!)
done
trap 'kill "${agents[@]}" 2>/dev/null; wait; exit 143' TERM INT
status=0
for agent in "${agents[@]}"; do wait "$agent" || status=$?; done
exit "$status"
