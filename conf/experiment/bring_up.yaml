# @package _global_
# The table for a new backend: 20 nets against the CPU. Add device= and, if it needs them, imports=.
model:
  - mnist_mlp
  - mnist_cnn
  - mnist_bn
  - alexnet
  - resnet18
  - vgg16
  - squeezenet1_0
  - densenet161
  - inception_v3
  - googlenet
  - shufflenet_v2_x1_0
  - mobilenet_v2
  - mobilenet_v3_large
  - mobilenet_v3_small
  - resnext50_32x4d
  - wide_resnet50_2
  - mnasnet1_0
  - efficientnet_b0
  - efficientnet_b4
  - regnet_y_400mf
