# A rehearsal of ZeRO-3: two real DeepSpeed ranks on the CPU.
distributed_type: DEEPSPEED
num_processes: 2
gpu_ids: "-1,-1"  # hides any GPU
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true  # shard while loading
  deepspeed_multinode_launcher: standard  # each node starts its own processes; no SSH
