"""Lean blocks: a transformer block as ten kernels, in place of the forty ops of its own code.

There is no code per family. `trace` runs a block's own code on stand-in values, `wiring` works out from them
how its layers are joined, and `block` runs that. A block that does anything else keeps its own code.
"""
