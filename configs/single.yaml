# One process on one device.
distributed_type: "NO"
num_processes: 1
