"""Folding a condition into a model's weights, and writing that model for any engine to load."""
