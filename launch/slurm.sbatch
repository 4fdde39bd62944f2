#!/usr/bin/env bash
# Train under Slurm. Near the time limit the run saves and is requeued; after that, or preemption, it resumes.
# Submit from the checkout, or a folder that `prmtrain init` has filled, with your cluster's own options:
#
#   sbatch --nodes=2 --gpus-per-node=8 --time=4:00:00 launch/slurm.sbatch configs/zero3.yaml train lightman-prm
#
#SBATCH --job-name=prmtrain
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@660
set -euo pipefail

NODES=$SLURM_JOB_NUM_NODES
MAIN_ADDRESS=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
MAIN_PORT=${MAIN_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
export NODES MAIN_ADDRESS MAIN_PORT

# shellcheck disable=SC2016  # each node fills in its own rank
srun --kill-on-bad-exit bash -c 'NODE_RANK=$SLURM_NODEID exec "$@"' _ launch/multinode.sh "$@" train.resume=true &
step=$!

save_and_requeue() {
  scancel --signal=TERM "$SLURM_JOB_ID"  # reaches the training step, not this script
  wait "$step" || true
  scontrol requeue "$SLURM_JOB_ID"
  exit
}
trap save_and_requeue USR1
trap 'wait "$step"; exit' TERM  # cancelled or preempted: the step has had SIGTERM too, and is saving
wait "$step"
