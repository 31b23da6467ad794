# @package _global_
# An engine's values: an .npz or .safetensors file, or a folder of .npy files.
# It needs model.path=, and the torch original as reference.model.
model:
  source: arrays
mode: eval
