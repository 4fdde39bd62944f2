# ZeRO-3 with the optimiser and the weights in CPU memory. AdamW is compiled on first use, so it needs a C++ compiler.
distributed_type: DEEPSPEED
num_processes: 8
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true  # shard while loading
  offload_optimizer_device: cpu
  offload_param_device: cpu
  deepspeed_multinode_launcher: standard  # each node starts its own processes; no SSH
