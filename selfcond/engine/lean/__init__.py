"""A lean block runs a transformer block as ten fused kernels, in place of the forty ops of its own code.

There is no code for each model family. `planning` finds the blocks that can be lean: `trace` runs a block's
own code on random values, and `wiring` works out from them how its layers are connected. `execution` then
runs the lean blocks, and `forcing` applies conditions in them. Any other block keeps its own code.
"""
