# @package _global_
# A Slurm job array, through submitit. Add hydra.launcher.partition=, .gpus_per_node= and so on.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  mode: MULTIRUN
  launcher:
    cpus_per_task: 4
    mem_gb: 32
    timeout_min: 60
    array_parallelism: 64
  sweeper:
    max_batch_size: 1000 # Slurm's default limit on the size of an array is 1,001
