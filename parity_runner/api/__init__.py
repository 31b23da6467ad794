"""The Python API: the same jobs as the command line runs, on live modules and without Hydra."""
