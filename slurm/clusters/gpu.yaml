# Nodes with 8 GPUs and InfiniBand, and software from modules. Copy it and put in your site's names.
partition: gpu
account: my-project
qos: normal
constraint: a100            # a node feature; `sinfo -o "%P %G %f"` lists them
gpus_per_node: 8
gpu: a100                   # lets the planner check that a layout fits, and choose one for `parallel: auto`
network_bandwidth: 25       # GB/s between nodes, for each GPU
cpus_per_node: 64
memory: 480G
time_limit: "12:00:00"      # of one attempt: the job requeues itself until training is done
save_seconds: 300           # the warning comes this long before the limit: allow a validation and a save

save_minutes: 30            # the most training that a fault can cost, if it leaves no snapshot
spare_nodes: 0              # idle nodes, which take the place of any that fail
mail_user: null             # your address, for mail when the run recovers, fails or finishes

setup:                      # shell lines, run first in every job
  - module load cuda
python: /shared/venvs/manyheads/bin/python   # left out: the one that ran `manyheads submit`

network_interface: ib0
env:                        # exported as they are, with no expansion
  NCCL_DEBUG: WARN
  NCCL_IB_HCA: mlx5
min_bandwidth: 5            # GB/s between two nodes; a slower node is named and left out

sbatch:                     # any other #SBATCH lines
  - --exclusive

prepare:                    # what differs for the job that prepares the data, which asks for no GPU
  partition: cpu
  nodes: 1                  # more share the work, with the same result
  constraint: null
  cpus_per_node: 8
  memory: 32G
  sbatch: []
evaluate:                   # and for the job that averages and scores
  cpus_per_node: 8
  memory: 64G
  time_limit: "01:00:00"
  sbatch: []
