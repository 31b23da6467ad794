# BatchNorm and a residual on 1x28x28 inputs.
source: builtin
name: mnist_bn
