# @package _global_
# Each op of torch's own test table, in each dtype. Add device=, and model.name=PATTERN for fewer ops.
defaults:
  - override /model: op
model.name: "*"
dtype: [float32, bfloat16, float16]
