# @package _global_
# One model at both precisions, each against the float64 reference. Round-off all but vanishes in the
# second job; a fault, or a hidden cast to float32, does not.
dtype: [float32, float64]
