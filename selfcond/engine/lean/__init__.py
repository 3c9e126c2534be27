"""A lean block runs a transformer block as ten fused kernels, in place of the forty ops of its own code.

There is no code for each model family. `planning` finds the blocks that can be lean: `trace` runs a block's
own code on random values, and `wiring` works out from them how its layers are connected. `execution` then
runs the lean blocks, and `forcing` applies conditions in them. Any other block keeps its own code.

The q, k and v projections share one matmul, and so do the gate and up projections. Each residual add is fused
with its norm, and the rotary embedding with the write to the cache. On a CPU, lean blocks need fp32 and the
C++ kernels. On CUDA, the weights that share a matmul become views of one tensor, so that merging takes no
extra memory. They remain views afterwards, with the same names and values.
"""
