"""Responses: each unit's output, pooled over a sentence's own tokens."""
