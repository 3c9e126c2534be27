"""Experts: a model's units, ranked by how well they detect a concept.

`running.py` holds the command. It calls `finding.py`, which gets responses from `store/source.py`, ranks them
with `ranking.py` and returns the `Experts` of `table.py`.
"""
