# torch as shipped: null leaves a switch alone.
cudnn_enabled: null
cudnn_deterministic: null
cudnn_benchmark: null
deterministic_algorithms: null
cublas_workspace: null
conv_tf32: null
matmul_tf32: null
reduced_precision_reduction: null
attention_backend: null
