# @package _global_
# How many distinct values each gradient takes in 225 runs on the same data, against batch size.
model: small_net
determinism: stock
repeats: 225
batch_size: [1, 4, 16, 32, 64, 128, 256]
