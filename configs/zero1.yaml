# DeepSpeed ZeRO-1: the optimiser's state is sharded.
distributed_type: DEEPSPEED
num_processes: 8
deepspeed_config:
  zero_stage: 1
  deepspeed_multinode_launcher: standard  # each node starts its own processes; no SSH
