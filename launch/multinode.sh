#!/usr/bin/env bash
# Run this once on every node, with NODE_RANK from 0. MAIN_ADDRESS is node 0's, and train.output_dir is on a shared disk.
#
#   NODES=2 NODE_RANK=0 MAIN_ADDRESS=node0 launch/multinode.sh configs/zero3.yaml train lightman-prm
#
# PROCESSES, on each node, defaults to the number of visible GPUs, or 1 without any. MAIN_PORT defaults to 29500.
set -euo pipefail
config=${1:?usage: multinode.sh CONFIG COMMAND [ARGUMENT ...]}
shift
: "${NODES:?set it to the number of nodes}" "${NODE_RANK:?set it to 0 up to NODES - 1}" "${MAIN_ADDRESS:?set it to node 0}"
processes=${PROCESSES:-$(python -c 'import torch; print(max(torch.cuda.device_count(), 1))')}

export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-600}  # seconds to save after SIGTERM
exec accelerate launch --quiet --config_file "$config" --num_machines "$NODES" --num_processes $((NODES * processes)) \
  --machine_rank "$NODE_RANK" --main_process_ip "$MAIN_ADDRESS" --main_process_port "${MAIN_PORT:-29500}" \
  -m prmtrain "$@"
