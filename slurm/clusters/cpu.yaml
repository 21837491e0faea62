# Nodes with no GPU.
partition: cpu
cpus_per_node: 16
ranks_per_node: 16          # a rank a core is faster than threads, if each gets a few hundred tokens a step
memory: 32G
time_limit: "02:00:00"
save_seconds: 120
