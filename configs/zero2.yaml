# DeepSpeed ZeRO-2: the optimiser's state and the gradients are sharded.
distributed_type: DEEPSPEED
num_processes: 8
deepspeed_config:
  zero_stage: 2
  deepspeed_multinode_launcher: standard  # each node starts its own processes; no SSH
