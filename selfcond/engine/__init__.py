"""The engine that runs a model.

`runner` prepares a model for any work. `opening.open_engine` then picks the decode loop in `loop`, or the
slower `own_cache` engine. A step of the loop goes from `scheduler` through `forward` to `sampler`.

The loop supports full, sliding-window and chunked attention, attention sinks, soft caps, shared keys and
values, and heads up to 512 wide. Cached state is never shared between conditions.

On CUDA, a step's number of tokens is rounded up to one of a few sizes. Each size has one graph with
conditions and one without. The loop also queues the next pass before it reads the last one's tokens. A
finished row may thus be computed once more, and a new request may wait one more step, but no token changes.
"""
