# As training scripts set it for speed: cuDNN times its kernels and takes the fastest.
cudnn_enabled: true
cudnn_deterministic: false
cudnn_benchmark: true
deterministic_algorithms: false
cublas_workspace: null
conv_tf32: null
matmul_tf32: null
reduced_precision_reduction: null
attention_backend: null
