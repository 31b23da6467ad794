# Every key and its default is in parity_runner/worker/protocol/schema.py; docs/configuration.md explains them.
defaults:
  - schema
  - model: resnet18
  - data: random
  - determinism: strict
  - tolerance: calibrated
  - optimizer: none
  - model@reference.model: null
  - optimizer@reference.optimizer: null
  - determinism@reference.determinism: strict
  - _self_
  - experiment: null
  - launcher: null
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

hydra:
  job:
    name: parity_runner
    chdir: false
  # Microseconds keep apart the runs that a script starts together.
  run:
    dir: outputs/runs/${now:%Y-%m-%d_%H-%M-%S_%f}
  sweep:
    dir: outputs/sweeps/${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: ${hydra.job.num}
