"""selfcond's kernels, which take and return plain tensors. Each op has a reference in plain torch.

Bad input raises ValueError. The kernels that run inside a model take fp32, fp16 or bf16, compute in fp32, and
use 64-bit offsets. Only `overwrite_` and `linear_overwrite` are differentiable.

The "triton" backend of those kernels never waits for the host, so a CUDA graph can capture it. It therefore
clips or skips an index that is out of range, where "numba" raises an error. Numba compiles a kernel on first
use, and caches the result.
"""
