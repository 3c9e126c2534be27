"""The engine that runs a model.

`runner` prepares a model for any work. `opening.open_engine` then picks the decode loop in `loop`, or the
slower `own_cache` engine. A step of the loop goes from `scheduler` through `forward` to `sampler`.
"""
