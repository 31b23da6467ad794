# @package _global_
# A Python file whose build() returns a JAX function and its weights. Needs the jax extra.
# It needs model.path=, and the torch original as reference.model.
model:
  source: jax
mode: eval
