"""An OpenAI-compatible server over the decode loop, with a condition for each request.

A request passes through `app`, `routes` (with its body from `protocol`) and `service` to `batcher`. Its
tokens come back through `detokenizer` and `replies`.
"""
