"""Choosing k: sweep it, measure the concept's presence and the text's fluency, and keep the result."""
