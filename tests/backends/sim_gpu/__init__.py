"""A stand-in for CUDA: the device `sim`, registered through PrivateUse1 on import (torch 2.10 on).

Put this folder's parent on PYTHONPATH, and run with `device=sim imports=[sim_gpu]`. It imitates the ways in
which CUDA differs from the CPU and which matter to a comparison. It is no evidence about a real GPU.
"""

from . import attention, autocast, cublas, cudnn, device, inductor, kernels

__all__ = ["attention", "autocast", "cublas", "cudnn", "device", "inductor", "kernels"]
