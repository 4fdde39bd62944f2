# A rehearsal of DDP: two ranks on the CPU. It says MULTI_GPU because accelerate starts only one process for a CPU.
distributed_type: MULTI_GPU
num_processes: 2
gpu_ids: "-1,-1"  # hides any GPU
