# @package _global_
# Ray tasks: on this machine, or with hydra.launcher.ray.init.address= on a cluster.
defaults:
  - override /hydra/launcher: ray

hydra:
  mode: MULTIRUN
  launcher:
    ray:
      init:
        include_dashboard: false
        log_to_driver: false
      remote:
        num_cpus: 1
        max_retries: 1
