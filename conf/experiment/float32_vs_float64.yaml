# @package _global_
# One model at both precisions, each against the float64 reference. A difference that is round-off
# shrinks by about nine digits in the second job; a fault does not.
dtype: [float32, float64]
