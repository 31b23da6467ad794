# Repeatable kernels at full precision.
cudnn_enabled: true
cudnn_deterministic: true
cudnn_benchmark: false
deterministic_algorithms: true
cublas_workspace: ":4096:8"
conv_tf32: false
matmul_tf32: false
reduced_precision_reduction: false
attention_backend: null
