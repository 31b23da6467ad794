# @package _global_
# An ONNX file, run in ONNX Runtime. Needs the onnx extra.
# It needs model.path=, and the torch original as reference.model.
model:
  source: onnx
mode: eval
