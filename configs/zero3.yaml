# DeepSpeed ZeRO-3: the optimiser's state, the gradients and the weights are sharded.
distributed_type: DEEPSPEED
num_processes: 8
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true  # shard while loading
  deepspeed_multinode_launcher: standard  # each node starts its own processes; no SSH
