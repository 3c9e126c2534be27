"""Experts: a model's units, ranked by how well they detect a concept."""
