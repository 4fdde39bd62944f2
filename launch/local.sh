#!/usr/bin/env bash
# Run a prmtrain command on this machine.
#
#   launch/local.sh configs/zero3.yaml train lightman-prm [section.key=value ...]
#
# PROCESSES defaults to the number of visible GPUs, or 2 for a rehearsal on the CPU.
set -euo pipefail
config=${1:?usage: local.sh CONFIG COMMAND [ARGUMENT ...]}
shift

gpus=$(python -c 'import torch; print(torch.cuda.device_count())')
[[ $gpus -gt 0 && $(basename "$config") != cpu_* ]] || gpus=2
processes=${PROCESSES:-$gpus}
if [[ $(basename "$config") == single.yaml || ($processes -eq 1 && $(basename "$config") == *ddp.yaml) ]]; then
  exec python -m prmtrain "$@"  # accelerate would give a lone process only 5 seconds to save after SIGTERM
fi

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}  # seconds to save after SIGTERM
exec accelerate launch --quiet --config_file "$config" --num_processes "$processes" --main_process_port 0 \
  -m prmtrain "$@"
