# Every GPU holds the whole model and its optimiser.
distributed_type: MULTI_GPU
num_processes: 8
