# @package _global_
# Several jobs at once on this machine: one for each of `devices`, or else two.
defaults:
  - override /hydra/launcher: joblib

hydra:
  mode: MULTIRUN
  launcher:
    n_jobs: ${count:${devices},2}
    batch_size: 1
