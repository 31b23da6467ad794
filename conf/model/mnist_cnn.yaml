# Convolutions and pooling on 1x28x28 inputs.
source: builtin
name: mnist_cnn
