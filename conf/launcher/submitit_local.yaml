# @package _global_
# submitit's processes on this machine, to try a sweep before it goes to Slurm.
defaults:
  - override /hydra/launcher: submitit_local

hydra:
  mode: MULTIRUN
  sweeper:
    max_batch_size: 2 # the local executor has no queue: it starts a whole batch at once
