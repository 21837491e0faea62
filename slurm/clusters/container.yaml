# Jobs run in an image that has manyheads installed.
partition: gpu
gpus_per_node: 4
gpu_type: h100              # asks for --gres=gpu:h100:4
cpus_per_node: 48
time_limit: "04:00:00"
container:
  runtime: apptainer        # or singularity, or pyxis
  image: /shared/images/manyheads.sif
  mounts:                   # must cover the run folder, the data and MANYHEADS_CACHE, each at its own path
    - /shared:/shared
python: python              # inside the image
