# @package _global_
# One function or module on the inputs that break kernels. Add model.path=FILE.py.
dtype: [float32, bfloat16, float16]
input_scale: [1, 0.001, 100]
input_layout: [as_given, transposed, sliced, padded, offset, transposed@*, sliced@*]
gradient_layout: [as_given, transposed, sliced, padded, offset, expanded]
batch_size: [null, 1, 31, 32, 33, 127, 129]
check_overwrites: [false, true]
check_nans: true
one_at_a_time: [input_scale, input_layout, gradient_layout, batch_size, check_overwrites]
